"""A GGUF file's tokenizer gives the ids, text and prompts of the one that it was converted from."""

import inspect
import json
import random
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import gguf
import huggingface_hub as hf
import numpy as np
import pytest
import transformers
from gguf import TokenType
from tiktoken_ext import openai_public
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)
from tokenizers.processors import TemplateProcessing
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.tokenization_utils_base import generate_merges

from .common import refusal
from .harness import GRANITE, ROOT, SMOLLM2, request, serve

CONVERTED = ROOT / "tests/gguf/granitemoe.gguf"
# The rows that an embedding has beyond the tokenizer's last id.
PADDING = 5
PROSE = """\
It's 12345 o'clock, and THEY'LL pay $1,000.50 for Cửa Việt's cafe\u0301.
Größere Bäume. Élève à l'école. Привет, мир! 火车站台abc、カタカナとひらがな。안녕하세요
नमस्ते दुनिया สวัสดีครับ مرحبا ٣٤٥ ½ 🦙\u200d🔥
def parseHTTPHeader(x_1):\r\n\tif x_1 >=   42:  # a/b//\n\n        return {"k": [1, 22]}/\n/
"""
# Short cuts from the prose, in a random order, put every kind of character beside every other.
CUTS = [PROSE[at : at + 3] for at in range(len(PROSE))] + [" ", "  ", "\n", "'s", "7"] * 12
MIXED = "".join(random.Random(0).choices(CUTS, k=2500))
TEXTS = [PROSE, MIXED, " leading", "<s>a<think> b</think></s> c [PAD9]", "ŧ\U0001f600 unseen"]
# A word that is a token, though no merge makes it.
UNMERGED = "Ġunseen"

LLAMA3 = inspect.signature(TikTokenConverter).parameters["pattern"].default
with mock.patch.object(openai_public, "load_tiktoken_bpe"):
    O200K = openai_public.o200k_base()["pat_str"]
CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# No package that the tests use has these three. They follow the makers' published files.
TEKKEN = O200K.replace(CONTRACTIONS, "").replace("{1,3}", "")
KIMI = r"[\p{Han}]+|" + O200K.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"\n/]", r"\n]")
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]


def write(folder, original, model, add=lambda writer: None):
    """Writes a tiny model with this tokenizer, as llama.cpp's converter describes one."""
    texts = {id_: text for text, id_ in original.get_vocab().items()}
    ids, added = range(len(texts) + PADDING), original.get_added_tokens_decoder()

    def kind(id_):
        if id_ in added:
            return TokenType.CONTROL if added[id_].special else TokenType.USER_DEFINED
        if id_ not in texts:
            return TokenType.UNUSED
        is_byte = model != "gpt2" and texts[id_].startswith("<0x")
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    path = folder / "model.gguf"
    reader, writer = gguf.GGUFReader(CONVERTED), gguf.GGUFWriter(path, "granitemoe")
    for key, field in reader.fields.items():
        if key.startswith("granitemoe.") and not key.endswith("vocab_size"):
            writer.add_key_value(key, field.contents(), field.types[0])
    writer.add_tokenizer_model(model)
    writer.add_token_list([texts.get(id_, f"[PAD{id_}]") for id_ in ids])
    writer.add_token_types([kind(id_) for id_ in ids])
    add(writer)
    for tensor in reader.tensors:
        data = tensor.data
        if tensor.name in ["token_embd.weight", "output.weight"]:
            data = np.resize(data, (len(ids), data.shape[1]))
        writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_bpe(folder, original, pre, source=None):
    """Takes the merges, the special ids and the template from the files in `source`."""
    if not source:
        original.save(str(folder / "tokenizer.json"))

    def add(writer):
        writer.add_tokenizer_pre(pre)
        gguf.SpecialVocab(source or folder, load_merges=True).add_to_gguf(writer, quiet=True)
        if not source:
            writer.add_bos_token_id(original.token_to_id("<s>"))

    return write(folder, original, "gpt2", add)


def post(node, route, **body):
    status, reply = request(f"{node.url}/{route}", json.dumps(body).encode())
    assert status == 200, reply
    return json.loads(reply)


@contextmanager
def compared(path, original, texts=TEXTS):
    """Serves the file, and checks that it encodes and decodes as the original does."""
    with serve(path, "--weights=bf16") as node:
        node.ready()
        for text in texts:
            assert post(node, "tokenize", prompt=text)["tokens"] == original.encode(text).ids
            ids = original.encode(text, add_special_tokens=False).ids
            decoded = original.decode(ids, skip_special_tokens=False)
            assert post(node, "detokenize", tokens=ids)["prompt"] == decoded
        yield node


@pytest.mark.parametrize(("name", "pre"), [(GRANITE, "refact"), (SMOLLM2, "smollm")])
def test_published_tokenizers_and_their_chats(name, pre, tmp_path):
    files = [hf.hf_hub_download(name, it) for it in ["tokenizer.json", "tokenizer_config.json"]]
    folder, original = Path(files[0]).parent, Tokenizer.from_file(files[0])
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROSE}]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    chat = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with compared(write_bpe(tmp_path, original, pre, folder), original) as node:
        assert post(node, "tokenize", messages=messages)["tokens"] == chat


def train(pre_tokenizer, alphabet=()):
    """Trains without splitting words, so that any other word boundary gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    options = {"initial_alphabet": list(alphabet), "max_token_length": 8, "show_progress": False}
    tokenizer.train_from_iterator([PROSE, MIXED], trainers.BpeTrainer(vocab_size=2500, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def add_markers(tokenizer, adds_bos):
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens([AddedToken(it, normalized=False) for it in ["<think>", "</think>"]])
    if adds_bos:
        bos = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=bos)
    return tokenizer


BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


@pytest.fixture(scope="module")
def trained():
    vocab, merges = train(BYTES, BYTES.alphabet())
    return vocab | {UNMERGED: len(vocab)}, merges


@pytest.mark.parametrize(
    ("pre", "splitter", "ignore_merges"),
    [
        ("qwen2", "Qwen2Tokenizer", False),
        ("qwen35", "Qwen3_5Tokenizer", False),
        ("olmo", "GPTNeoXTokenizer", False),
        ("deepseek-v3", DEEPSEEK, False),
        ("joyai-llm", DEEPSEEK, False),
        ("llama-bpe", [LLAMA3], True),
        ("glm4", [LLAMA3], True),
        ("gpt-4o", [O200K], True),
        ("tekken", [TEKKEN], True),
        ("kimi-k2", [KIMI], True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_named_pre_tokenizers(pre, splitter, ignore_merges, trained, tmp_path):
    vocab, merges = trained
    if pre == "kimi-k2":
        merges = generate_merges(vocab)
    original = Tokenizer(models.BPE(vocab, merges, ignore_merges=ignore_merges))
    original.decoder = decoders.ByteLevel()
    if isinstance(splitter, str):
        theirs = getattr(transformers, splitter)().backend_tokenizer
        original.normalizer, original.pre_tokenizer = theirs.normalizer, theirs.pre_tokenizer
    else:
        splits = [pre_tokenizers.Split(Regex(regex), "isolated") for regex in splitter]
        original.pre_tokenizer = pre_tokenizers.Sequence([*splits, BYTES])
    add_markers(original, adds_bos=pre in ["llama-bpe", "tekken"])
    assert (UNMERGED in original.encode(TEXTS[-1]).tokens) == ignore_merges
    with compared(write_bpe(tmp_path, original, pre), original):
        pass


@pytest.mark.parametrize("prefix", ["legacy", "first", "never"])
def test_sentencepiece(prefix, tmp_path):
    learnt, _ = train(pre_tokenizers.Metaspace(split=False))
    # The vocabulary starts as Llama 2's and Mixtral's do.
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁▁"]
    vocab = {piece: id_ for id_, piece in enumerate(dict.fromkeys([*first, *learnt]))}
    # The scores do not follow the ids, and many are equal.
    scores = {piece: -float(id_ * 7919 % 500) for piece, id_ in vocab.items()}
    theirs = transformers.LlamaTokenizer(
        vocab, generate_merges(vocab, scores), add_prefix_space=prefix != "never"
    )
    original = add_markers(theirs.backend_tokenizer, adds_bos=True)
    if prefix == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        original.normalizer, original.pre_tokenizer = normalizers.Sequence(steps), None

    def add(writer):
        others = original.get_vocab_size() + PADDING - len(scores)
        writer.add_token_scores([*scores.values(), *[-1000.0] * others])
        writer.add_add_space_prefix(prefix != "never")
        if prefix == "first":
            writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", prefix)

    with compared(write(tmp_path, original, "llama", add), original):
        pass


def test_gemma_4(tmp_path):
    learnt, merges = train(pre_tokenizers.Metaspace(split=False))
    first = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{it:02X}>" for it in range(256))]
    vocab = {piece: id_ for id_, piece in enumerate(dict.fromkeys([*first, *learnt]))}
    original = add_markers(transformers.GemmaTokenizer(vocab, merges).backend_tokenizer, True)

    def add(writer):
        writer.add_token_merges([" ".join(merge) for merge in merges])
        writer.add_bos_token_id(original.token_to_id("<s>"))
        writer.add_add_space_prefix(False)

    with compared(write(tmp_path, original, "gemma4", add), original):
        pass


def test_templates_end_tokens_and_sampling_defaults(tmp_path):
    vocab = {letter: id_ for id_, letter in enumerate(sorted(BYTES.alphabet()))}
    original = Tokenizer(models.BPE(vocab, []))
    original.add_special_tokens(["<s>", "<|return|>", "<|call|>", "<|end|>", "<|over|>"])
    id_of = original.token_to_id

    def add(writer):
        writer.add_tokenizer_pre("gpt-4o")
        writer.add_bos_token_id(id_of("<s>"))
        writer.add_eot_token_id(id_of("<|over|>"))
        templates = {"default": "{{ bos_token }}a", "tool_use": "{{ bos_token }}b"}
        writer.add_chat_template([{"name": n, "template": t} for n, t in templates.items()])
        writer.add_sampling_top_k(1)

    with serve(write(tmp_path, original, "gpt2", add), "--weights=bf16") as node:
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        tools = [{"type": "function", "function": {"name": "f"}}]
        assert post(node.ready(), "tokenize", **chat)["tokens"] == [id_of("<s>"), id_of("a")]
        assert post(node, "tokenize", **chat, tools=tools)["tokens"] == [id_of("<s>"), id_of("b")]

        def complete(**options):
            body = {"model": "m", "prompt": "a", "max_tokens": 8} | options
            return post(node, "v1/completions", **body)["choices"][0]

        for token in ["<|return|>", "<|call|>", "<|over|>", "<|end|>"]:
            reason = complete(logit_bias={id_of(token): 100})["finish_reason"]
            assert reason == ("length" if token == "<|end|>" else "stop")
        assert complete(seed=1) == complete(temperature=0) != complete(seed=1, top_k=-1)


def test_an_unknown_pre_tokenizer_is_refused_by_name(trained, tmp_path):
    path = write_bpe(tmp_path, add_markers(Tokenizer(models.BPE(*trained)), False), "novel")
    line = refusal("serve", "--port=0", "--weights=bf16", "--model", path)
    assert 'tokenizer.ggml.pre is "novel"' in line and "model.gguf" in line
