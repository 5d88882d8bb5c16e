"""The forms in which the hub holds one and the same model."""

import base64
import json

import ml_dtypes
import numpy as np
import pytest
import tiktoken

from .checkpoints import read_tensors, write_tensors
from .common import answer, copy_of_tiny, edit_config, refusal
from .harness import ROOT, TINY, request, serve
from .test_families import FAMILIES, NAMES

# No matrix of a tiny model divides into whole blocks of this shape.
BLOCK = (7, 16)


def answer_of(model):
    with serve(model, "--weights=bf16") as node:
        return answer(node.ready())


def in_fp8(values, block=BLOCK):
    """Returns the FP8 values, a scale for each block, and their products."""
    grid = [-(-size // side) for size, side in zip(values.shape[-2:], block, strict=True)]
    scales = np.random.default_rng(0).uniform(0.01, 0.02, (*values.shape[:-2], *grid))
    scales = scales.astype(np.float32)
    spread = scales.repeat(block[0], -2).repeat(block[1], -1)[
        ..., : values.shape[-2], : values.shape[-1]
    ]
    small = (values.astype(np.float32) / spread).astype(ml_dtypes.float8_e4m3fn)
    return small, scales, small.astype(np.float32) * spread


@pytest.mark.parametrize(
    "source", [TINY, *(FAMILIES / n for n in NAMES if "fp" not in n)], ids=lambda p: p.name
)
def test_fp8_weights_are_their_values_times_their_scales(source, tmp_path):
    tensors, scaled, plain = read_tensors(source), {}, {}
    for name, values in tensors.items():
        if (
            ("proj" in name or "experts" in name or "_linear" in name)
            and values.ndim > 1
            and "bias" not in name
        ):
            scaled[name], scaled[f"{name}_scale_inv"], plain[name] = in_fp8(values)
    floats, small = (copy_of_tiny(tmp_path / name, source) for name in ["floats", "fp8"])
    write_tensors(floats, tensors | plain)
    write_tensors(small, tensors | scaled, files=200)
    edit_config(small, quantization_config={"quant_method": "fp8", "weight_block_size": BLOCK})
    assert answer_of(small) == answer_of(floats)


@pytest.mark.parametrize(("strategy", "block"), [("channel", [1, 4096]), ("block", BLOCK)])
def test_fp8_as_compressed_tensors_has_it(strategy, block, tmp_path):
    source = FAMILIES / "glm4_moe"
    tensors, scaled, plain = read_tensors(source), {}, {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scaled[name], scaled[f"{name}_scale"], plain[name] = in_fp8(tensors[name], block)
    floats, small = (copy_of_tiny(tmp_path / name, source) for name in ["floats", "fp8"])
    write_tensors(floats, tensors | plain)
    write_tensors(small, tensors | scaled)
    weights = {"num_bits": 8, "type": "float", "strategy": strategy, "block_structure": BLOCK}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    edit_config(
        small, quantization_config=settings | {"config_groups": {"a": {"weights": weights}}}
    )
    assert answer_of(small) == answer_of(floats)


@pytest.mark.parametrize(
    ("settings", "suffix"),
    [
        ({"quant_method": "fp8"}, "_scale"),
        ({"quant_method": "fp8"}, "_scale_inv"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale"),
    ],
)
def test_fp8_with_one_scale_for_a_matrix(settings, suffix, tmp_path):
    source = FAMILIES / "glm4_moe"
    tensors, scaled, plain = read_tensors(source), {}, {}
    for index, name in enumerate(name for name in tensors if name.endswith("_proj.weight")):
        scale = np.array(0.01 + index / 1000, np.float32)
        scaled[name] = (tensors[name].astype(np.float32) / scale).astype(ml_dtypes.float8_e4m3fn)
        scaled |= {name + suffix: scale, name.replace("weight", "input_scale"): 2 * scale}
        plain[name] = scaled[name].astype(np.float32) * scale
    floats, small = (copy_of_tiny(tmp_path / name, source) for name in ["floats", "fp8"])
    write_tensors(floats, tensors | plain)
    write_tensors(small, tensors | scaled)
    edit_config(small, quantization_config=settings)
    assert answer_of(small) == answer_of(floats)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (None, "it is FP8, but no quantization_config says so"),
        ({"quant_method": "fp8"}, "_scale_inv: its shape is"),
        ({"quant_method": "fp8", "weight_block_size": None}, "no weight_block_size"),
        ({"quant_method": "hqq"}, '"hqq" is not supported'),
        ({"quant_method": "compressed-tensors"}, "config_groups is empty"),
    ],
)
def test_fp8_that_the_config_does_not_explain(settings, named, tmp_path):
    model = copy_of_tiny(tmp_path, FAMILIES / "qwen3_moe-fp8")
    edit_config(model, quantization_config=settings)
    assert named in refusal("serve", "--model", model, "--port=0")


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("mixtral", {"num_hidden_layers": 1}, "model.layers.1."),
        ("gpt_oss", {"attention_bias": False}, "self_attn.k_proj.bias"),
        ("glm4_moe", {"use_qk_norm": False}, "self_attn.k_norm.weight"),
        ("deepseek_v3", {"n_shared_experts": 0}, "mlp.shared_experts.down_proj.weight"),
    ],
)
def test_a_config_that_leaves_weights_unused(family, changes, named, tmp_path):
    edit_config(model := copy_of_tiny(tmp_path, FAMILIES / family), **changes)
    line = refusal("serve", "--model", model, "--port=0")
    assert named in line and "its config has no use for it" in line


def test_granite_as_transformers_holds_it(tmp_path):
    names = {
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
    }
    model, tensors = copy_of_tiny(tmp_path), read_tensors(TINY)
    for old, new in (names | {"router.layer": "router"}).items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    write_tensors(model, tensors)
    assert answer_of(model) == answer_of(TINY)


def test_kimi_k2_is_deepseek_by_another_name(tmp_path):
    model = copy_of_tiny(tmp_path, FAMILIES / "deepseek_v3")
    edit_config(model, model_type="kimi_k2")
    assert answer_of(model) == answer_of(FAMILIES / "deepseek_v3")


def test_kimi_k25_as_moonshot_names_its_layers(tmp_path):
    model = copy_of_tiny(tmp_path, FAMILIES / "kimi_k25")
    tensors = {n.replace("model.blocks", "model.layers"): t for n, t in read_tensors(model).items()}
    assert "language_model.model.layers.0.input_layernorm.weight" in tensors
    write_tensors(model, tensors)
    assert answer_of(model) == answer_of(FAMILIES / "kimi_k25")


def test_a_tokenizer_of_ranks_alone_agrees_with_tiktoken(tmp_path):
    text = (ROOT / "README.md").read_text() + "It's 12345 CamelCASE's 火车站台abc\n\n  x<|im_end|>"
    pieces = [bytes([byte]) for byte in range(256)]
    data = text.encode()
    pieces += list(
        dict.fromkeys(data[at : at + n] for n in [2, 3, 4] for at in range(0, len(data) - n, 3))
    )
    model = copy_of_tiny(tmp_path, FAMILIES / "qwen3")
    tensors = read_tensors(model)
    table = np.resize(tensors["model.embed_tokens.weight"], (len(pieces) + 256, 40))
    write_tensors(model, tensors | {"model.embed_tokens.weight": table})
    edit_config(model, vocab_size=len(table))
    (model / "tokenizer.json").unlink()
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    (model / "tiktoken.model").write_text("".join(lines))
    end = {str(len(pieces) + 2): {"content": "<|im_end|>", "special": True}}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": end}
    (model / "tokenizer_config.json").write_text(json.dumps(config))

    upper, lower = (
        rf"[{c}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for c in [r"\p{Lu}\p{Lt}", r"\p{Ll}"]
    )
    words = [
        rf"[^\r\n\p{{L}}\p{{N}}]?{upper}{a}{lower}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for a, b in ["*+", "+*"]
    ]
    rest = [r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
    theirs = tiktoken.Encoding(
        "kimi",
        pat_str="|".join([r"[\p{Han}]+", *words, *rest]),
        mergeable_ranks={piece: rank for rank, piece in enumerate(pieces)},
        special_tokens={"<|im_end|>": len(pieces) + 2},
    )
    with serve(model) as node:
        _, reply = request(f"{node.ready().url}/tokenize", json.dumps({"prompt": text}).encode())
        tokens = json.loads(reply)["tokens"]
        assert (
            tokens == theirs.encode(text, allowed_special="all") and len(tokens) < len(data) / 1.5
        )
        _, reply = request(f"{node.url}/detokenize", json.dumps({"tokens": tokens}).encode())
        assert json.loads(reply)["prompt"] == text
