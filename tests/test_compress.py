"""`compress`, and serving what it writes."""

import json
import shutil

import pytest

from .accuracy import Errors, prompt_logprobs
from .checkpoints import read_tensors, write_tensors
from .common import answer, copy_of_tiny, edit_config, edit_tensor, eval_figures, reference, refusal
from .emulator import emulated
from .harness import BINARY, FIXTURES, ROOT, TINY, Process, run, serve, wait_for_shards
from .hub import REPOSITORY, Hub
from .pieces import as_floats, read_checked

TEXT = ROOT / "LICENSE"
CALIBRATED = ("--calibration", TEXT)
RECIPES = {
    "q4": ("--format=q4", *CALIBRATED),
    "astc": ("--format=astc", "--recovery-rank=4", *CALIBRATED),
    "palette": ("--format=palette", "--bits=5.9", "--recovery-rank=2", *CALIBRATED),
}
MODELS = [path.parent for path in sorted(FIXTURES.glob("**/config.json"))]
# The quantized fixtures hold only their changed tensors, and test_quantized.py completes them.
MODELS = [path for path in MODELS if path.parent.name != "quantized" or path.name == "floats"]
FIRST, SECOND = (f"model-0000{number}-of-00004.safetensors" for number in [1, 2])
BOUNDS = Errors(0.03, 0.17)


def compress(out, *flags, model=TINY):
    result = run("compress", "--model", model, "--out", out, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def divergence(model, original=TINY, *flags):
    found = eval_figures(
        "--model", model, "--reference", original, "--text", TEXT, "--chunk-length=100", *flags
    )
    return found["text", "KL"]["value"]


def logprobs(model, *flags, name="m"):
    with serve(model, *flags, env=emulated()) as node:
        return prompt_logprobs(node.ready(), reference("granitemoe-bf16")["tokens"], name)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")
    for name, flags in RECIPES.items():
        compress(folder / name, *flags)
    return folder


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.name)
def test_every_family(model, tmp_path):
    compress(tmp_path / "saved", "--format=q4", model=model)
    assert divergence(tmp_path / "saved", model, "--reference-weights=q4") == 0
    flags = ("--format=palette", "--bits=16", "--recovery-rank=2", "--calibration-tokens=1024")
    compress(tmp_path / "palette", *flags, *CALIBRATED, model=model)
    assert 0 < divergence(tmp_path / "palette", model) < 0.1


@pytest.mark.parametrize(("name", "kl"), [("palette", 0.0074345), ("astc", 0.0139049)])
def test_what_the_first_release_has_stored_still_opens(name, kl):
    assert divergence(ROOT / "tests/stored" / name) == pytest.approx(kl, rel=0.01)


def test_saved_q8_needs_no_flag_and_no_original(expected, tmp_path):
    compress(tmp_path / "out", "--format=q8", model=(original := copy_of_tiny(tmp_path)))
    shutil.rmtree(original)
    with serve(tmp_path / "out") as node:
        assert answer(node.ready()) == expected


@pytest.mark.parametrize("name", ["q4", "palette"])
def test_the_files_are_as_documented_and_an_adapter_stacks_on_recovery(made, name, tmp_path):
    floats, shapes = copy_of_tiny(tmp_path), {k: v.shape for k, v in read_tensors(TINY).items()}
    write_tensors(floats, as_floats(made / name, shapes))
    adapter = f"--adapter=a={FIXTURES / 'adapters/granite'}"
    got, exact = (
        [logprobs(*model, adapter, name=served) for served in "ma"]
        for model in [(made / name,), (floats, "--weights=bf16")]
    )
    # Activations in int8 make a median error of about 0.02, and a missing recovery one of 0.08.
    assert all(errors.are_within(BOUNDS) for errors in map(Errors.between, got, exact))
    assert Errors.between(*got).median > 0.1


def test_each_step_wins_accuracy_back(made, tmp_path):
    compress(tmp_path / "plain", "--format=astc")
    compress(tmp_path / "calibrated", "--format=astc", *CALIBRATED)
    plain, calibrated, recovered = map(
        divergence, [tmp_path / "plain", tmp_path / "calibrated", made / "astc"]
    )
    assert recovered < calibrated < plain


@pytest.mark.parametrize("flags", [(), CALIBRATED])
def test_the_printed_bits_are_true_and_meet_the_budget(flags, tmp_path):
    report = compress(tmp_path, "--format=palette", "--bits=5.2", "--recovery-rank=1", *flags)
    experts = sum(it.nbytes for name, it in read_checked(tmp_path).items() if "put_linear" in name)
    weights = 3 * 7 * 3 * 72 * 41
    assert report["feed_forward"] == {
        "weights": weights,
        "bytes": experts,
        "bits_per_weight": 8 * experts / weights,
    }
    assert 5.15 < 8 * experts / weights <= 5.2 and len(report["formats"]) > 1
    assert report["whole"]["bytes"] == sum(
        it.stat().st_size for it in tmp_path.glob("*.safetensors")
    )
    assert report["whole"]["weights"] == sum(it.size for it in read_tensors(TINY).values())


def test_a_layer_that_matters_more_gets_more_bits(tmp_path):
    model, tensors = copy_of_tiny(tmp_path), read_tensors(TINY)
    quiet = "model.layers.1.block_sparse_moe.output_linear.weight"
    write_tensors(model, tensors | {quiet: tensors[quiet].astype("float32") / 100})
    compress(tmp_path / "out", "--format=palette", "--bits=5", *CALIBRATED, model=model)
    widths = json.loads((tmp_path / "out/config.json").read_text())["trackyard_compression"][
        "widths"
    ]
    assert set(widths[1]) == {"2"} and "4" in widths[0] and "4" in widths[2]


@pytest.mark.parametrize("name", ["astc", "palette"])
def test_the_same_bits_in_a_cluster_whose_nodes_read_only_their_shards(
    made, name, cluster, tmp_path
):
    with serve(made / name) as node:
        alone = answer(node.ready())
    with Hub(made / name) as hub:
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "XDG_CACHE_HOME": str(tmp_path),
        }
        cluster.etcd()
        router = cluster.router(REPOSITORY, "--replicas=1", "--rebalance=0", env=env)
        cluster.node("expert", env=env)
        wait_for_shards(router, [21])
        others = sum(it.nbytes for it in read_tensors(made / name, FIRST).values())
        assert (
            hub.weight_bytes
            <= sum(it.stat().st_size for it in (made / name).glob("*.safetensors")) - others
        )
        cluster.node("track", env=env)
        assert answer(router.ready()) == alone and router.status()["weights"] == name
        second = cluster.node("expert", f"--cache-dir={tmp_path / 'second'}", env=env)
        wait_for_shards(router, [10, 11])
        assert (
            answer(router) == alone
            and second.metric("shards_loaded_total", **{"from": "peer"}) >= 10
        )


def test_split_heads_and_the_gpu(made):
    on_cpu = logprobs(made / "palette")
    for flags in [["--tracks=2"], ["--device=cuda", "--expert-nodes=2"]]:
        assert Errors.between(logprobs(made / "palette", *flags), on_cpu).are_within(BOUNDS)


def test_an_interrupted_run_does_not_load_and_resumes_to_the_same_bytes(tmp_path):
    text, out = tmp_path / "text", tmp_path / "out"
    text.write_text(TEXT.read_text() * 6)
    flags = ("--format=palette", "--bits=5", "--calibration", text)
    command = ("compress", "--model", TINY, "--out", out, *flags)
    with Process(BINARY, *command, "--threads=1") as first:
        while not (out / SECOND).exists():
            assert first.process.poll() is None, first.log()
        with first.frozen():
            assert "another process is compressing" in refusal(*command)
            first.kill()
    written = (out / SECOND).stat()
    assert "its compression is unfinished" in refusal("serve", "--model", out, "--port=0")
    assert "another model, text or flags" in refusal(*command, "--recovery-rank=1")
    resumed = run(*command)
    assert "2/4, done before" in resumed.stderr and "sensitivity" not in resumed.stderr
    assert "BITS PER WEIGHT" in resumed.stdout and (out / SECOND).stat().st_ino == written.st_ino
    compress(tmp_path / "whole", *flags)
    assert contents(out) == contents(tmp_path / "whole")


def flip_a_bit(model, _):
    data = bytearray((model / SECOND).read_bytes())
    data[-1000] ^= 1
    (model / SECOND).write_bytes(data)


def edit_section(**changes):
    def edit(model, _):
        section = json.loads((model / "config.json").read_text())["trackyard_compression"]
        edit_config(model, trackyard_compression=section | changes)

    return edit


def take_a_file_of_another_run(model, scratch):
    compress(scratch, *RECIPES["palette"], "--calibration-tokens=600")
    shutil.copy(scratch / SECOND, model)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (flip_a_bit, "fails its checksum"),
        (take_a_file_of_another_run, "not those that its config was made with"),
        (edit_section(version=2), "compressed in version 2, and this release reads 1"),
        (edit_section(widths=["25"]), "gives feed-forward layer 0 no format"),
        (edit_section(format="astc"), ":palette: the checkpoint has it, but its config has no use"),
        (edit_section(widths=["22" * 7] * 3), "its config has no use for it"),
        (
            edit_section(recovery_rank=0),
            ":expand: the checkpoint has it, but its config has no use",
        ),
        (lambda model, _: edit_config(model, num_hidden_layers=2), "model.layers.2."),
        (lambda model, _: edit_config(model, num_local_experts=6), "its config has no use for it"),
        (lambda model, _: edit_config(model, vocab_size=260), "embed_tokens.weight[0:263"),
        (edit_section(recovery_rank=3), "its shape is [2, 72]"),
    ],
)
def test_damage_is_named(made, damage, named, tmp_path):
    damage(model := copy_of_tiny(tmp_path, made / "palette"), tmp_path / "scratch")
    assert named in refusal("serve", "--model", model, "--port=0")


def test_what_cannot_be_done_is_refused(made, tmp_path):
    def refused(*flags, model=TINY, out=tmp_path / "out"):
        return refusal("compress", "--model", model, "--out", out, *flags)

    assert "needs at least 3.4" in refused("--format=palette", "--bits=2")
    assert "only for --format palette" in refused("--format=q4", "--bits=4")
    assert "compressed already" in refused("--format=q4", model=made / "q4")
    assert "too little text" in refused("--format=q4", "--calibration=/dev/null")
    assert not (tmp_path / "out").exists()
    before = contents(model := copy_of_tiny(tmp_path))
    assert "it is not empty" in refused("--format=q4", model=model, out=model)
    assert contents(model) == before
    name = "model.layers.2.block_sparse_moe.output_linear.weight"
    edit_tensor(model, name, lambda data: data[:-2] + b"\xc0\x7f")
    assert f"{name}: it holds a value" in refused("--format=astc", model=model)

    serving = ("serve", "--port=0", "--model")
    assert "compressed to astc, not q4" in refusal(*serving, made / "astc", "--weights=q4")
    assert "first run trackyard compress" in refusal(*serving, TINY, "--weights=palette")
