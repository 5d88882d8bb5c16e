"""Each GGUF architecture against transformers, from the files that `make_gguf.py` writes; and
quantized tensors against the `gguf` package's own decoding."""

import json
import re
from dataclasses import dataclass

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind
from safetensors.numpy import save_file

from .accuracy import Errors, logprob_errors, prompt_logprobs
from .common import copy_of_tiny, edit_config, reference, refusal
from .emulator import emulated
from .ggml import random_tensor
from .harness import FIXTURES, run, serve
from .test_adapters import ADAPTERS
from .test_adapters import BOUNDS as ADAPTER_BOUNDS
from .test_families import bounds

FILES = FIXTURES.parent / "gguf"
NAMES = sorted(path.stem for path in FILES.glob("*.gguf"))
TOKENS = reference("granitemoe-bf16")["tokens"][:40]
KINDS = {bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32, str: Kind.STRING, list: Kind.ARRAY}


@dataclass
class File:
    """A file's keys, and each tensor's type and array. Quantized arrays have a row's bytes last."""

    keys: dict
    tensors: dict

    @classmethod
    def read(cls, name):
        reader = gguf.GGUFReader(FILES / f"{name}.gguf")
        keys = {k: it.contents() for k, it in reader.fields.items() if not k.startswith("GGUF.")}
        return cls(keys, {it.name: (it.tensor_type, np.array(it.data)) for it in reader.tensors})

    def set(self, keys):
        """Sets keys of the file's architecture, or removes those that are `None`."""
        self.keys |= {f"{self.keys['general.architecture']}.{k}": v for k, v in keys.items()}
        self.keys = {key: value for key, value in self.keys.items() if value is not None}
        return self

    def floats(self, name):
        kind, data = self.tensors[name]
        return gguf.quants.dequantize(data, kind).astype(np.float32)

    def take(self, name):
        values = self.floats(name)
        del self.tensors[name]
        return values

    def put(self, name, values):
        self.tensors[name] = Type.F32, np.ascontiguousarray(values, np.float32)

    def layers_with(self, name):
        prefixes = [f"blk.{layer}." for layer in range(8)]
        found = [prefix for prefix in prefixes if prefix + name in self.tensors]
        assert found
        return found

    def dequantized(self):
        return File(self.keys, {name: (Type.F32, self.floats(name)) for name in self.tensors})

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.keys["general.architecture"])
        for key, value in self.keys.items():
            if key != "general.architecture":
                item = Kind.UINT64 if ".ple." in key else None
                writer.add_key_value(key, value, KINDS[type(value)], item)
        for name, (kind, data) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def notes(name):
    return json.loads((FILES / f"{name}.json").read_text())


def expected(name):
    """Returns transformers' logprobs for the checkpoint that a file was converted from."""
    return notes(name) if notes(name)["changes"] else reference(notes(name)["original"])


def bounds_of(name, weights="bf16"):
    return bounds("mixtral" if name == "granitemoe" else name, weights)


def scores(model, *flags, tokens=TOKENS, name="m", env=None):
    with serve(model, *flags, env=env) as node:
        return prompt_logprobs(node.ready(), tokens, name)


def refused(file, folder, *flags):
    return refusal("serve", "--model", file.write(folder / "m.gguf"), "--port=0", *flags)


@pytest.mark.parametrize("name", NAMES)
def test_logprobs_agree_with_transformers_alone_and_on_expert_nodes(name):
    model, tokens = FILES / f"{name}.gguf", expected(name)["tokens"]
    alone = scores(model, "--weights=bf16", tokens=tokens)
    assert Errors.between(alone, expected(name)["logprobs"]).are_within(bounds_of(name))
    assert scores(model, "--weights=bf16", "--expert-nodes=2", tokens=tokens) == alone


@pytest.mark.parametrize("name", ["llama3", "qwen3", "gpt_oss"])
def test_split_heads(name):
    with serve(FILES / f"{name}.gguf", "--weights=bf16", "--tracks=2") as node:
        assert logprob_errors(node.ready(), expected(name)).are_within(bounds_of(name))


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss-mxfp4"])
def test_stored_gives_the_bits_of_the_original_by_default(name, tmp_path):
    """Floats become q8 in both, and MXFP4 keeps its codes in both."""
    original = copy_of_tiny(tmp_path, FIXTURES / notes(name)["original"])
    edit_config(original, **notes(name)["changes"])
    assert scores(FILES / f"{name}.gguf", "--weights=stored") == scores(original)


@pytest.mark.parametrize(
    ("name", "adapter"),
    [("granitemoe", "granite"), ("llama3", "llama"), ("qwen3_5_moe_text", "qwen3_5_moe")],
)
def test_an_adapter_of_the_original_agrees_with_peft(name, adapter):
    flags = "--weights=bf16", f"--adapter=a={ADAPTERS / adapter}"
    with serve(FILES / f"{name}.gguf", *flags) as node:
        errors = logprob_errors(node.ready(), reference(f"adapters/{adapter}"), "a")
    assert errors.are_within(ADAPTER_BOUNDS)


def with_one_kv_b(file):
    """Joins the keys' and the values' expansion, as the converter once left them."""
    for layer in file.layers_with("attn_k_b.weight"):
        keys, values = (file.take(f"{layer}attn_{part}_b.weight") for part in "kv")
        both = np.concatenate([keys.swapaxes(1, 2), values], 1)
        file.put(f"{layer}attn_kv_b.weight", both.reshape(-1, both.shape[-1]))
    for key in ["attention.key_length", "attention.value_length"]:
        file.set({key: file.keys[f"deepseek2.{key}_mla"], f"{key}_mla": None})


def with_a_tensor_for_each_expert(file):
    for layer in file.layers_with("ffn_up_exps.weight"):
        for part in ["gate", "up", "down"]:
            for index, values in enumerate(file.take(f"{layer}ffn_{part}_exps.weight")):
                file.put(f"{layer}ffn_{part}.{index}.weight", values)
    file.set({"attention.key_length": None, "attention.value_length": None})


def with_ssm_in(file):
    heads = file.keys["qwen3next.ssm.group_count"]
    keys = heads * file.keys["qwen3next.ssm.state_size"]
    for layer in file.layers_with("attn_gate.weight"):
        parts = np.split(file.take(f"{layer}attn_qkv.weight"), [keys, 2 * keys])
        parts.append(file.take(f"{layer}attn_gate.weight"))
        width = parts[0].shape[-1]
        by_head = np.concatenate([part.reshape(heads, -1, width) for part in parts], 1)
        file.put(f"{layer}ssm_in.weight", by_head.reshape(-1, width))
    file.set({"attention.recurrent_layers": None, "full_attention_interval": 2})


def with_fused_qkv(file):
    for layer in file.layers_with("attn_q.weight"):
        for kind in ["weight", "bias"]:
            parts = [file.take(f"{layer}attn_{part}.{kind}") for part in "qkv"]
            file.put(f"{layer}attn_qkv.{kind}", np.concatenate(parts))


def without_yarn_settings(file):
    file.set({f"rope.scaling.yarn_{key}": None for key in ["truncate", "beta_fast", "beta_slow"]})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("deepseek_v3", with_one_kv_b),
        ("mixtral", with_a_tensor_for_each_expert),
        ("qwen3_next", with_ssm_in),
        ("llama3", with_fused_qkv),
        ("gpt_oss", without_yarn_settings),
    ],
)
def test_other_converters_layouts(name, change, tmp_path):
    file = File.read(name)
    change(file)
    with serve(file.write(tmp_path / "m.gguf"), "--weights=bf16") as node:
        assert logprob_errors(node.ready(), expected(name)).are_within(bounds_of(name))


def deepseek_of_shape(layers, experts):
    """Repeats the first, dense layer, and ends with one that has `experts` experts."""
    file, random = File.read("deepseek_v3"), np.random.default_rng(1)
    sparse = file.layers_with("ffn_up_exps.weight")[0]
    old = dict(file.tensors)
    file.tensors = {name: it for name, it in old.items() if not name.startswith("blk.")}
    for layer, source in enumerate(["blk.0."] * (layers - 1) + [sparse]):
        for name in [name for name in old if name.startswith(source)]:
            file.tensors[name.replace(source, f"blk.{layer}.")] = old[name]
    for name in [name for name in file.tensors if re.search("_exps|gate_inp|probs_b", name)]:
        values = file.floats(name)
        file.put(name, random.normal(0, values.std(), (experts, *values.shape[1:])))
    sizes = {"block_count": layers, "leading_dense_block_count": layers - 1}
    return file.set(sizes | {"expert_count": experts, "expert_used_count": 8})


@pytest.mark.parametrize(
    ("shape", "original", "usual"),
    [
        (
            (61, 256),
            {"expert_group_count": 8, "expert_group_used_count": 4},
            {"expert_group_count": 1},
        ),
        ((61, 384), {"rope.scaling.yarn_beta_fast": 1.0}, {"rope.scaling.yarn_beta_fast": 32.0}),
        ((47, 64), {"expert_gating_func": 2}, None),
    ],
    ids=["DeepSeek V3", "Kimi K2", "GLM-4.7-Flash"],
)
def test_an_old_file_gets_the_settings_of_its_original(shape, original, usual, tmp_path):
    def scores_with(keys):
        file = deepseek_of_shape(*shape).set({"rope.scaling.original_context_length": 4096})
        return scores(file.set(keys).write(tmp_path / "m.gguf"), "--weights=bf16")

    without = scores_with(dict.fromkeys(original))
    assert without == scores_with(original)
    assert usual is None or without != scores_with(usual)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama3", "embedding_length", None),
        ("llama3", "block_count", 2**31),
        ("llama3", "attention.head_count", 0),
        ("llama3", "attention.head_count_kv", [2, 1]),
        ("llama3", "attention.causal", False),
        ("llama3", "rope.scaling.type", "longrope"),
        ("llama3", "rope.dimension_count", 12),
        ("mixtral", "attention.sliding_window", 13),
        ("qwen3", "pooling_type", 3),
        ("granitemoe", "expert_shared_feed_forward_length", 64),
        ("olmoe", "attention.clamp_kqv", 8.0),
        ("glm4_moe", "nextn_predict_layers", 4),
        ("deepseek_v3", "expert_gating_func", None),
        ("deepseek_v3", "attention.temperature_scale", 0.1),
        ("qwen3_next", "attention.recurrent_layers", [True]),
        ("deepseek_v32", "swiglu_clamp_exp", 7.0),
        ("deepseek_v4-fp4", "swiglu_clamp_shexp", 7.0),
        ("deepseek_v4-fp4", "expert_gating_func", 2),
        ("gemma4", "attention.sliding_window_pattern", [True] * 4),
        ("glm5_next", "attention.indexer.kpool_select_tail", False),
        ("qwen4_exp", "attention.compress_ratios", [0, 4, 0, 2]),
        ("qwen4_exp", "ple.head_offsets", [0, 0, 0, 0]),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(name, key, value, tmp_path):
    assert f".{key} " in refused(File.read(name).set({key: value}), tmp_path)


def test_an_unknown_architecture_is_refused_by_name(tmp_path):
    file = File.read("llama3")
    file.keys["general.architecture"] = "mamba"
    assert re.search('"mamba".*granitemoe', refused(file, tmp_path))


@pytest.mark.parametrize(
    ("tensor", "values", "cause"),
    [
        ("blk.1.attn_q_norm.weight", np.ones(10), "no use for it"),
        ("blk.2.attn_norm.weight", np.ones(40), "no use for it"),
        ("output.bias", np.ones(263), "no use for it"),
        ("blk.1.attn_k.weight", None, "missing"),
        ("blk.1.attn_k.weight", np.ones((40, 20)), "its shape is [40, 20]"),
        ("rope_freqs.weight", np.arange(5, 0, -1), "other factors"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_wrong_tensor_is_refused_by_name(tensor, values, cause, tmp_path):
    file = File.read("llama3")
    if values is None:
        file.take(tensor)
    else:
        file.put(tensor, values)
    line = refused(file, tmp_path)
    assert tensor in line and cause in line


WIDTH = 256
EXPERTS = {
    "ffn_gate_inp": (Type.F32, 4, WIDTH),
    "ffn_gate_exps": (Type.Q4_K, 4, WIDTH, WIDTH),
    "ffn_up_exps": (Type.Q4_K, 4, WIDTH, WIDTH),
    "ffn_down_exps": (Type.Q6_K, 4, WIDTH, WIDTH),
}
SHARED_EXPERT = {
    "ffn_gate_shexp": (Type.Q5_0, WIDTH, WIDTH),
    "ffn_up_shexp": (Type.Q5_0, WIDTH, WIDTH),
    "ffn_down_shexp": (Type.Q2_K, WIDTH, WIDTH),
}
ATTENTION = {
    "attn_q": (Type.Q4_K, WIDTH, WIDTH),
    "attn_k": (Type.Q4_K, 128, WIDTH),
    "attn_v": (Type.Q6_K, 128, WIDTH),
    "attn_output": (Type.Q5_K, WIDTH, WIDTH),
}
OTHER_TYPES = {
    "attn_q": (Type.IQ4_XS, WIDTH, WIDTH),
    "attn_k": (Type.F16, 128, WIDTH),
    "attn_v": (Type.Q8_0, 128, WIDTH),
    "attn_output": (Type.Q4_1, WIDTH, WIDTH),
    "ffn_gate_exps": (Type.Q3_K, 4, WIDTH, WIDTH),
    "ffn_up_exps": (Type.Q5_K, 4, WIDTH, WIDTH),
    "ffn_down_exps": (Type.Q4_0, 4, WIDTH, WIDTH),
}
GRID_TYPES = {
    "attn_q": (Type.IQ1_S, WIDTH, WIDTH),
    "attn_k": (Type.IQ1_M, 128, WIDTH),
    "attn_v": (Type.IQ3_S, 128, WIDTH),
    "attn_output": (Type.IQ2_S, WIDTH, WIDTH),
    "ffn_gate_exps": (Type.IQ2_XXS, 4, WIDTH, WIDTH),
    "ffn_up_exps": (Type.IQ2_XS, 4, WIDTH, WIDTH),
    "ffn_down_exps": (Type.IQ3_XXS, 4, WIDTH, WIDTH),
}
LATENT = {
    "attn_q": (Type.Q4_K, 4 * (32 + 16), WIDTH),
    "attn_kv_a_mqa": (Type.Q6_K, WIDTH + 16, WIDTH),
    "attn_kv_a_norm": (Type.F32, WIDTH),
    "attn_k_b": (Type.Q5_0, 4, WIDTH, 32),
    "attn_v_b": (Type.Q4_K, 4, 64, WIDTH),
    "attn_output": (Type.Q4_K, WIDTH, WIDTH),
    "exp_probs_b.bias": (Type.F32, 4),
}
DELTA = {
    "attn_qkv": (Type.Q5_K, 2 * 2 * 32 + WIDTH, WIDTH),
    "attn_gate": (Type.Q4_K, WIDTH, WIDTH),
    "ssm_beta": (Type.Q8_0, 8, WIDTH),
    "ssm_alpha": (Type.Q4_K, 8, WIDTH),
    "ssm_conv1d": (Type.F32, 2 * 2 * 32 + WIDTH, 4),
    "ssm_dt.bias": (Type.F32, 8),
    "ssm_norm": (Type.F32, 32),
}
GATED = ATTENTION | {
    "attn_q": (Type.Q4_K, 2 * WIDTH, WIDTH),
    "attn_q_norm": (Type.F32, 64),
    "attn_k_norm": (Type.F32, 64),
}
HEADS = {"attention.key_length": 64, "attention.value_length": 64, "rope.dimension_count": 64}


def wide(name, keys, layers):
    """Returns a random model with a fixture's tokenizer. Each token goes to all four experts, so
    that rounding cannot tip a gate."""
    file, random = File.read(name), np.random.default_rng(0)
    sizes = {"embedding_length": WIDTH, "block_count": len(layers), "feed_forward_length": WIDTH}
    file.set(sizes | {"expert_count": 4, "expert_used_count": 4} | keys)
    tensors = {
        "token_embd": (Type.Q4_K, 263, WIDTH),
        "output": (Type.Q6_K, 263, WIDTH),
        "output_norm": (Type.F32, WIDTH),
    }
    norms = {"attn_norm": (Type.F32, WIDTH), "ffn_norm": (Type.F32, WIDTH)}
    for index, layer in enumerate(layers):
        tensors |= {f"blk.{index}.{n}": it for n, it in (norms | EXPERTS | layer).items()}
    file.tensors = {
        n if n.endswith(".bias") else f"{n}.weight": (kind, random_tensor(random, kind, shape))
        for n, (kind, *shape) in tensors.items()
    }
    return file


def wide_mixtral():
    return wide("mixtral", HEADS, [ATTENTION, OTHER_TYPES])


def wide_grids():
    return wide("mixtral", HEADS, [GRID_TYPES])


def wide_deepseek():
    keys = {
        "attention.q_lora_rank": None,
        "attention.kv_lora_rank": WIDTH,
        "attention.key_length_mla": 32 + 16,
        "attention.value_length_mla": 64,
        "rope.dimension_count": 16,
        "leading_dense_block_count": 0,
        "expert_feed_forward_length": WIDTH,
        "expert_group_count": None,
    }
    return wide("deepseek_v3", keys, [LATENT | SHARED_EXPERT])


def wide_qwen3_5(output=Type.Q4_K):
    """A block of `ssm_out` spans eight value heads as Q4_K, and one as Q8_0."""
    keys = HEADS | {
        "expert_feed_forward_length": WIDTH,
        "expert_shared_feed_forward_length": WIDTH,
        "ssm.state_size": 32,
        "ssm.time_step_rank": 8,
        "ssm.inner_size": WIDTH,
    }
    shared = SHARED_EXPERT | {"ffn_gate_inp_shexp": (Type.F32, 1, WIDTH)}
    layers = [DELTA | shared | {"ssm_out": (output, WIDTH, WIDTH)}, GATED | shared]
    file = wide("qwen3_5_moe_text", keys, layers)
    file.put("blk.0.ssm_a", -np.geomspace(0.02, 1, 8))
    return file


def wide_qwen3_5_by_blocks():
    return wide_qwen3_5(Type.Q8_0)


# Quantized products take int8 activations, which is all that the two models differ in.
STORED_BOUNDS = Errors(0.03, 0.1)


@pytest.mark.parametrize(
    "make", [wide_mixtral, wide_grids, wide_deepseek, wide_qwen3_5, wide_qwen3_5_by_blocks]
)
def test_quantized_tensors_agree_with_their_decoded_values(make, tmp_path):
    file = make()
    model = file.write(tmp_path / "quantized.gguf")
    decoded = scores(file.dequantized().write(tmp_path / "f32.gguf"), "--weights=bf16")
    assert scores(model, "--weights=bf16") == decoded
    with serve(model, "--expert-nodes=2") as node:
        stored = prompt_logprobs(node.ready(), TOKENS)
        assert node.status()["weights"] == "stored"
    assert Errors.between(stored, decoded).are_within(STORED_BOUNDS)
    assert scores(model) == stored


def test_bench_has_random_weights_in_every_type_of_the_file(tmp_path):
    model = wide("mixtral", HEADS, [ATTENTION, GRID_TYPES]).write(tmp_path / "m.gguf")
    result = run("bench", "--config", model, "--prompt-tokens=8", "--output-tokens=2", "--rounds=1")
    assert result.returncode == 0 and "random stored weights" in result.stdout


def test_stored_experts_take_little_more_memory_than_in_the_file(tmp_path):
    file = wide_mixtral()
    size = sum(data.nbytes for name, (_, data) in file.tensors.items() if "_exps" in name)
    with serve(file.write(tmp_path / "m.gguf"), "--expert-nodes=1") as node:
        assert size <= node.ready().metric("shard_bytes") <= 1.05 * size


def test_an_adapter_follows_value_heads_that_are_in_the_files_order(tmp_path):
    adapter, random = tmp_path / "adapter", np.random.default_rng(1)
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    outputs = {"in_proj_qkv": 384, "in_proj_z": WIDTH, "in_proj_a": 8, "out_proj": WIDTH}
    factors = {}
    for module, rows in outputs.items():
        name = f"base_model.model.model.layers.0.linear_attn.{module}"
        factors[f"{name}.lora_A.weight"] = random.normal(0, WIDTH**-0.5, (2, WIDTH))
        factors[f"{name}.lora_B.weight"] = random.normal(0, 0.5, (rows, 2))
    factors = {name: values.astype(np.float32) for name, values in factors.items()}
    save_file(factors, adapter / "adapter_model.safetensors")

    model, flag = wide_qwen3_5().write(tmp_path / "m.gguf"), f"--adapter=a={adapter}"
    in_original_order = scores(model, flag, "--weights=bf16", name="a")
    with serve(model, flag) as node:
        adapted, plain = (prompt_logprobs(node.ready(), TOKENS, name) for name in "am")
    assert Errors.between(adapted, in_original_order).are_within(STORED_BOUNDS)
    assert Errors.between(plain, in_original_order).median > 5 * STORED_BOUNDS.median


def test_an_early_deepseek_file_with_a_quantized_kv_b(tmp_path):
    file = wide_deepseek()
    with_one_kv_b(file)
    name = "blk.0.attn_kv_b.weight"
    file.tensors[name] = Type.Q8_0, gguf.quants.quantize(file.floats(name), Type.Q8_0)
    model = file.write(tmp_path / "m.gguf")
    decoded = scores(file.dequantized().write(tmp_path / "f32.gguf"), "--weights=bf16")
    assert Errors.between(scores(model), decoded).are_within(STORED_BOUNDS)


def test_whole_numbers_are_refused_as_weights(tmp_path):
    file = File.read("llama3")
    file.tensors["output_norm.weight"] = Type.I32, np.ones(40, np.int32)
    assert re.search("output_norm.weight.*I32", refused(file, tmp_path))


def test_a_gpu_reads_a_mix_of_types_and_gives_its_experts_the_bits_of_the_cpu(tmp_path):
    model = wide_mixtral().write(tmp_path / "m.gguf")
    on_cpu = scores(model)
    assert scores(model, "--expert-device=cuda", env=emulated()) == on_cpu
    on_gpu = scores(model, "--device=cuda", env=emulated())
    assert Errors.between(on_gpu, on_cpu).are_within(STORED_BOUNDS)


def test_a_track_group_cuts_columns_only_between_blocks(tmp_path):
    file = wide_mixtral()
    line = refused(file, tmp_path, "--tracks=2")
    assert re.search("layers.0.self_attn.o_proj.*blocks of 256.*--weights", line)
    file.tensors["blk.0.attn_output.weight"] = file.tensors["blk.1.attn_output.weight"]
    model = file.write(tmp_path / "fine.gguf")
    assert Errors.between(scores(model, "--tracks=2"), scores(model)).are_within(STORED_BOUNDS)
