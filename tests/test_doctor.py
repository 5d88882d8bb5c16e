"""`doctor` and `bench`. On the emulator, the checks of `doctor` are the CUDA kernels' tests."""

import json

import pytest

from .common import refusal
from .emulator import emulated
from .harness import FIXTURES, TINY, run

CONFIG = TINY / "config.json"
SMALL = ("--config", CONFIG, "--prompt-tokens=20", "--memory=2MB")


def test_every_cuda_kernel_agrees_with_the_reference(tmp_path):
    log = tmp_path / "events"
    result = run("doctor", "--device=cuda", "--only=checks", "--json", env=emulated(log=log))
    assert result.returncode == 0, result.stdout + result.stderr
    checks = json.loads(result.stdout)["checks"]
    assert len(checks) >= 50 and all(check["error"] <= check["limit"] for check in checks)
    events = [line.split() for line in log.read_text().splitlines()]
    loaded, launched = ({e[1] for e in events if e[0] == kind} for kind in ["load", "launch"])
    assert len(loaded) > 40 and launched == loaded


def test_a_wrong_kernel_fails_its_checks():
    broken = emulated(skip_product=1, skip_activate=1, skip_attend=1)
    result = run("doctor", "--device=cuda", env=broken)
    verdicts = {
        line.split("  ")[0]: line.split()[-1] for line in result.stdout.splitlines() if line
    }
    assert result.returncode == 1 and "checks failed" in result.stderr
    assert verdicts["encode int8"] == "ok" and "KERNEL" not in verdicts
    assert {verdicts[name] for name in ["product q8", "experts bf16", "swiglu q4"]} == {"FAILED"}


def test_the_emulator_notices_an_access_out_of_bounds():
    result = run("doctor", "--device=cuda", "--only=checks", env=emulated(missing_bytes=1))
    assert result.returncode != 0 and "out of bounds in rows" in result.stderr


def test_the_cpu_has_the_bits_of_the_reference():
    result = run("doctor", *SMALL)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert result.returncode == 0 and "cpu/kv-f16/v1" in result.stdout
    assert sum(row[-3:] == ["0", "0", "ok"] for row in rows) >= 50
    assert any(row[:3] == ["experts", "q4", "20"] for row in rows)


def test_gpu_kernels_are_timed():
    result = run("doctor", "--device=cuda", "--only=speed", "--json", *SMALL, env=emulated())
    speeds = {(row["name"], row["tokens"]): row for row in json.loads(result.stdout)["speeds"]}
    assert len(speeds) == 27 and all(row["seconds"] > 0 for row in speeds.values())
    # 20 tokens reach all seven experts, each of three matrices padded to 64 by 96.
    experts = speeds["experts bf16", 20]
    assert (experts["bytes"], experts["operations"]) == (7 * 3 * 64 * 96 * 2, 20 * 3 * 6 * 41 * 72)


@pytest.mark.parametrize("flags", ["", "--device=cuda", "--device=cuda --expert-device=cpu"])
def test_bench_needs_only_a_config(flags, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(CONFIG.read_text())
    arguments = ("bench", "--config", config, "--prompt-tokens=30", "--output-tokens=5")
    text = run(*arguments, *flags.split(), env=emulated()).stdout
    assert "prefill, 1 × 30 tokens" in text and "GB/s" in text
    assert ("Emulator" in text, "cpu" in text) == ("cuda" in flags, flags != "--device=cuda")
    report = json.loads(
        run(*arguments, *flags.split(), "--streams=3", "--json", env=emulated()).stdout
    )
    assert report["tokens_per_second"]["decode"] > 0


def test_bench_times_each_power_of_two_of_threads():
    arguments = ("bench", "--config", CONFIG, "--output-tokens=5", "--scaling", "--threads=5")
    rows = json.loads(run(*arguments, "--json").stdout)["scaling"]
    assert [row["threads"] for row in rows] == [1, 2, 4, 5]
    assert all(row["tokens_per_second"]["decode"] > 0 for row in rows)
    lines = run(*arguments).stdout.splitlines()
    assert len(lines) == 4 and lines[0].count("(1.00×)") == 2


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["bench", "--config", TINY / "absent.json"], "absent.json"),
        (["bench", "--config", TINY / "tokenizer.json"], "model_type"),
        (["bench", "--config", CONFIG, "--prompt-tokens=4096"], "the model has 4096"),
        (["bench", "--config", CONFIG, "--memory=1kB"], "too little memory"),
        (["doctor", "--config", FIXTURES / "llama-f32/config.json"], "no experts"),
        (["doctor", "--only=speed", "--memory=1GB"], "too little memory"),
    ],
)
def test_what_cannot_be_timed_is_named(arguments, named):
    assert named in refusal(*arguments)
