"""A node that cannot start says why in one line."""

import shutil
import signal
import socket

import pytest

from .common import answer, copy_of_tiny, edit_config, edit_tensor, refusal
from .harness import FIXTURES, SMOLLM2, TINY, free_port, serve

BF16_NAN = b"\xc0\x7f"


def rewrite(path, edit):
    path.write_bytes(edit(path.read_bytes()))


DAMAGE = {
    'unsupported architecture "mamba"': lambda m: edit_config(m, model_type="mamba"),
    "but the config says [7, 80, 72]": lambda m: edit_config(m, intermediate_size=40),
    "model.layers.3": lambda m: edit_config(m, num_hidden_layers=4),
    "config.json: EOF": lambda m: rewrite(m / "config.json", lambda data: data[:50]),
    "tokenizer.json": lambda m: (m / "tokenizer.json").unlink(),
    "has neither model.safetensors": lambda m: (m / "model.safetensors").unlink(),
    "but its header says": lambda m: rewrite(m / "model.safetensors", lambda data: data[:-9]),
    "only 0 bytes": lambda m: rewrite(m / "model.safetensors", lambda _: b""),
    "no safetensors header": lambda m: rewrite(m / "model.safetensors", lambda _: b"version 1\n"),
    "damaged weights file": lambda m: rewrite(
        m / "model.safetensors", lambda data: data.replace(b"[263,72]", b"[963,72]")
    ),
    "layers.2.block_sparse_moe.output_linear.weight: it holds a value": lambda m: edit_tensor(
        m, "model.layers.2.block_sparse_moe.output_linear.weight", lambda d: d[:-2] + BF16_NAN
    ),
}


@pytest.mark.parametrize("named", DAMAGE)
def test_a_damaged_checkpoint(named, tmp_path):
    model = copy_of_tiny(tmp_path)
    DAMAGE[named](model)
    assert named in refusal("serve", "--model", model, "--port", 0)


def test_a_missing_part_of_a_sharded_checkpoint(tmp_path):
    model = shutil.copytree(FIXTURES / "llama-f16-sharded", tmp_path / "model")
    part = next(model.glob("model-00002-*"))
    part.unlink()
    assert part.name in refusal("serve", "--model", model, "--port", 0)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--memory", "100kB"], "too little memory: the weights take"),
        (["--memory", "900TiB"], "too little memory: --memory is"),
        (["--kv-cache", "1kB"], "too little memory: one page"),
        (["--memory", "1MB", "--kv-cache", "2MB"], "too little memory"),
        (["--max-model-len", 5000], "the model's limit is 4096"),
        (["--chunk-tokens", 5000], "--chunk-tokens"),
        (["--revision", "main"], "no revisions"),
    ],
)
def test_flags_that_cannot_work(flags, named):
    assert named in refusal("serve", "--model", TINY, "--port", 0, *flags)


def test_a_taken_port(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal("serve", "--model", TINY, "--port", port)
    assert f"127.0.0.1:{port}" in line and "in use" in line
    with socket.socket(type=socket.SOCK_DGRAM) as taken:
        taken.bind(("127.0.0.1", port))
        assert f"UDP 127.0.0.1:{port}" in refusal(
            "expert", *cluster.join_flags, f"--listen=127.0.0.1:{port}"
        )


def test_other_mistakes(cluster, tmp_path):
    assert "neither a folder nor a hub id" in refusal("serve", "--model=./nowhere", "--port=0")
    assert "ca.crt" in refusal("track", "--etcd", cluster.etcd_url, "--tls-dir", tmp_path)
    assert "exists already" in refusal("certs", cluster.tls_dir)
    assert "cannot reach" in refusal("status", "--url", f"127.0.0.1:{free_port()}")


def test_the_hub_fills_the_standard_cache_which_then_works_offline(tmp_path):
    online = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    # Nothing listens there, so a request would show.
    offline = online | {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    assert "HF_HUB_OFFLINE" in refusal("serve", "--model", SMOLLM2, "--port=0", env=offline)
    with serve(SMOLLM2, env=online) as node:
        commit = node.ready().status()["revision"]
        assert "downloading model.safetensors" in node.log()
    repository = tmp_path / f"models--{SMOLLM2.replace('/', '--')}"
    assert (repository / "refs" / "main").read_text() == commit
    assert (repository / "snapshots" / commit / "model.safetensors").is_symlink()
    with serve(SMOLLM2, env=offline) as node:
        assert node.ready().status()["revision"] == commit


def test_a_config_as_windows_editors_save_it(tmp_path, expected):
    model = copy_of_tiny(tmp_path)
    for path in model.glob("*config.json"):
        rewrite(path, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    with serve(model) as node:
        assert answer(node.ready()) == expected


def test_serve_stops_cleanly():
    with serve(TINY, "--expert-nodes", 2) as node:
        node.ready().process.send_signal(signal.SIGINT)
        assert node.process.wait(30) == 0
