"""INT4, INT8 and NVFP4 checkpoints, which `make_quantized.py` has written with their own tools."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from .accuracy import Errors, prompt_logprobs
from .checkpoints import read_tensors, write_tensors
from .common import answer, edit_config, edit_tensor, eval_figures, reference, refusal
from .emulator import emulated
from .harness import FIXTURES, ROOT, run, serve, wait_for_shards
from .hub import Hub, on_disk

FOLDER = FIXTURES / "quantized"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))
TOKENS = reference("quantized/awq")["tokens"]
EXPERT = "model.layers.0.mlp.experts.1.up_proj"
# Activations are int8 here, and the embedding is `q8`.
STORED_BOUNDS = Errors(0.02, 0.06)
FLOAT_BOUNDS = Errors(0.005, 0.015)


def checkpoint(name, folder, change=lambda tensors: None):
    """Puts the original's other tensors beside the quantized ones."""
    model = shutil.copytree(FOLDER / "floats", folder / name)
    shutil.copytree(FOLDER / name, model, dirs_exist_ok=True)
    replaced = reference(f"quantized/{name}")["digests"]
    tensors = {n: it for n, it in read_tensors(FOLDER / "floats").items() if n not in replaced}
    tensors |= read_tensors(FOLDER / name)
    change(tensors)
    write_tensors(model, tensors)
    return model


def scores(model, *flags, env=None):
    with serve(model, *flags, env=env) as node:
        return prompt_logprobs(node.ready(), TOKENS)


def errors(found, name):
    return Errors.between(found, reference(f"quantized/{name}")["logprobs"])


def refused(model, *flags):
    return refusal("serve", "--model", model, "--port=0", *flags)


@pytest.mark.parametrize("name", NAMES)
def test_logprobs_agree_with_transformers_alone_and_on_expert_nodes(name, tmp_path):
    model = checkpoint(name, tmp_path)
    with serve(model, "--expert-nodes=2") as node:
        stored = prompt_logprobs(node.ready(), TOKENS)
        assert node.status()["weights"] == "stored"
    assert errors(stored, name).are_within(STORED_BOUNDS)
    assert scores(model) == stored
    assert errors(scores(model, "--weights=bf16"), name).are_within(FLOAT_BOUNDS)


@pytest.mark.parametrize("name", ["int4", "nvfp4-modelopt"])
def test_a_gpu_gives_its_experts_the_bits_of_the_cpu(name, tmp_path):
    model = checkpoint(name, tmp_path)
    assert scores(model, "--expert-device=cuda", env=emulated()) == scores(model)
    assert errors(scores(model, "--device=cuda", env=emulated()), name).are_within(STORED_BOUNDS)


@pytest.mark.parametrize("name", ["awq", "nvfp4-modelopt", "int4-f16"])
def test_a_track_group_cuts_columns_between_groups(name, tmp_path):
    assert errors(scores(checkpoint(name, tmp_path), "--tracks=2"), name).are_within(STORED_BOUNDS)


def test_a_track_group_does_not_divide_a_group(tmp_path):
    assert "int4_g128's blocks of 128" in refused(checkpoint("nvfp4", tmp_path), "--tracks=2")


def test_expert_nodes_fetch_only_their_experts_from_the_hub(cluster, tmp_path):
    model = checkpoint("nvfp4-modelopt", tmp_path)
    size = sum(it.nbytes for name, it in read_tensors(model).items() if ".experts." in name)
    with Hub(model) as hub:
        cluster.etcd()
        router = cluster.router("maker/tiny", "--replicas=1", env=on_disk(hub, tmp_path / "a"))
        cluster.node("track", env=on_disk(hub, tmp_path / "b")).ready()
        before = hub.weight_bytes
        expert = cluster.node("expert", env=on_disk(hub, tmp_path / "c"))
        wait_for_shards(router, [2])
        assert prompt_logprobs(router.ready(), TOKENS) == scores(model)
        assert size <= hub.weight_bytes - before < 1.3 * size
        # Rows this short feel the four bytes of their factor.
        assert size <= expert.metric("shard_bytes") <= size * (72 + 4) / 72


def test_plan_needs_only_the_config_and_compress_rounds_again(tmp_path):
    model = checkpoint("int4", tmp_path)
    plan = run("plan", "--model", FOLDER / "int4/config.json", "--memory=1GB", "--json")
    assert json.loads(plan.stdout)["expert_bytes"] == 2 * 3 * 128 * 128 * 4.5 / 8
    result = run("compress", "--model", model, "--format=q8", "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert errors(scores(tmp_path / "out"), "int4").are_within(STORED_BOUNDS)


def test_scales_of_another_type_are_kept_if_their_values_fit(tmp_path):
    def widen(tensors):
        tensors |= {n: it.astype(np.float32) for n, it in tensors.items() if "weight_scale" in n}

    assert scores(checkpoint("int4", tmp_path / "f32", widen)) == scores(
        checkpoint("int4", tmp_path)
    )


def test_modelopt_in_each_of_its_spellings(tmp_path):
    model = checkpoint("nvfp4-modelopt", tmp_path)
    expected, plan = scores(model), ("plan", "--memory=1GB", "--json", "--model")
    assert run(*plan, model / "config.json").stdout == run(*plan, model).stdout != ""
    edit_config(model, quantization_config=None)
    assert scores(model) == expected
    file = model / "hf_quant_config.json"
    edit_config(model, quantization_config=json.loads(file.read_text())["quantization"])
    file.unlink()
    assert scores(model) == expected


@pytest.mark.parametrize("name", ["gptq", "nvfp4"])
def test_bench_and_eval(name, tmp_path):
    model = checkpoint(name, tmp_path)
    sizes = ("--prompt-tokens=8", "--output-tokens=2", "--rounds=1")
    result = run("bench", "--config", model / "config.json", *sizes)
    assert result.returncode == 0 and "random stored weights" in result.stdout
    (text := tmp_path / "text.txt").write_text((ROOT / "LICENSE").read_text()[:200])

    def divergence(*flags):
        flags = "--model", model, "--text", text, "--chunk-length=64", "--reference", *flags
        return eval_figures(*flags)["text", "KL"]["value"]

    assert divergence(model, "--reference-weights=bf16") < divergence(FOLDER / "floats") / 4


def test_an_adapter_changes_stored_weights_as_it_does_their_floats(tmp_path):
    adapter, random, factors = tmp_path / "adapter", np.random.default_rng(1), {}
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    for module in ["model.layers.0.self_attn.o_proj", EXPERT]:
        for part, shape in {"A": (2, 128), "B": (128, 2)}.items():
            values = random.normal(0, 0.25, shape).astype(np.float32)
            factors[f"base_model.model.{module}.lora_{part}.weight"] = values
    save_file(factors, adapter / "adapter_model.safetensors")
    model, found = checkpoint("awq", tmp_path), []
    for flags in [(), ("--weights=bf16",)]:
        with serve(model, f"--adapter=a={adapter}", *flags) as node:
            found.append(prompt_logprobs(node.ready(), TOKENS, "a"))
    assert Errors.between(*found).are_within(STORED_BOUNDS)
    assert errors(found[0], "awq").median > 5 * STORED_BOUNDS.median


def test_private_mode_checks_the_scales(machine, tmp_path):
    model = checkpoint("nvfp4-modelopt", tmp_path)
    policy = machine.policy(model)
    with machine.serving(model, policy) as (_, proxy), serve(model) as plain:
        assert answer(proxy) == answer(plain.ready())
    edit_tensor(model, f"{EXPERT}.weight_scale_2", lambda data: bytes([data[0] ^ 1]) + data[1:])
    assert "the weights check failed" in refused(model, *machine.flags(policy))


def test_the_second_version_of_gptq_has_its_zero_points_as_they_are(tmp_path):
    def raise_zeros(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            ones = 0x01010101 if "attn" in name else 0x11111111
            tensors[name] = (tensors[name].view(np.uint32) + np.uint32(ones)).view(np.int32)

    model = checkpoint("gptq", tmp_path / "v2", raise_zeros)
    settings = json.loads((model / "config.json").read_text())["quantization_config"]
    edit_config(model, quantization_config=settings | {"checkpoint_format": "gptq_v2"})
    assert scores(model) == scores(checkpoint("gptq", tmp_path))


@pytest.mark.parametrize(
    ("name", "tensor", "change", "cause"),
    [
        ("gptq", "g_idx", lambda it: it[::-1], "activation order"),
        ("gptq", "qzeros", None, "missing"),
        ("awq", "scales", lambda it: it[:1], "its shape is [1, 128]"),
        ("awq", "scales", lambda it: it * np.float16("nan"), "it holds a value"),
        ("int4", "weight_scale", lambda it: it.astype(np.float32) * 1.0001, "do not fit int4_bf16"),
        ("nvfp4", "weight_global_scale", lambda it: 0 * it, "it holds a value"),
        ("nvfp4-modelopt", "weight_scale_2", lambda it: np.stack([it, it]), "not one number"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_wrong_tensor_is_refused_by_name(name, tensor, change, cause, tmp_path):
    def edit(tensors):
        values = tensors.pop(f"{EXPERT}.{tensor}")
        tensors |= {f"{EXPERT}.{tensor}": change(values)} if change else {}

    line = refused(checkpoint(name, tmp_path, edit))
    assert EXPERT in line and cause in line


def test_floats_that_the_config_does_not_mention(tmp_path):
    def restore(module):
        def edit(tensors):
            for name in [name for name in tensors if name.startswith(module)]:
                del tensors[name]
            tensors[f"{module}.weight"] = read_tensors(FOLDER / "floats")[f"{module}.weight"]

        return checkpoint("awq", tmp_path / module, edit)

    attention = restore("model.layers.0.self_attn.k_proj")
    both = [scores(attention, *flags) for flags in [(), ("--weights=bf16",)]]
    assert Errors.between(*both).are_within(STORED_BOUNDS)
    # Nodes size their shards by the config, so it has to be right about experts.
    assert f"{EXPERT}.weight: it is not quantized, but" in refused(restore(EXPERT))
