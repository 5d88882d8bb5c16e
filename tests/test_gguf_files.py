"""Finding and opening GGUF files that the `gguf` package wrote, on disk and on a stand-in hub."""

import json
import shutil
import struct
from pathlib import Path

import gguf
import huggingface_hub as hf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from .common import answer, eval_figures, refusal
from .harness import FIXTURES, ROOT, TINY, Node, run, serve, wait_until_settled
from .hub import COMMIT, REPOSITORY, Hub, on_disk

CONVERTED = ROOT / "tests/gguf/granitemoe.gguf"
# The widths of the converted file, which are no whole blocks, and those that replace them.
WIDTHS = {72: 64, 36: 32, 41: 96, 18: 16}
Q8, Q4 = "tiny-Q8_0.gguf", "UD-Q4_0/tiny-UD-Q4_0-00001-of-00003.gguf"
SECOND = Q4.replace("00001", "00002")


def write(path, kind=Type.Q8_0, *, alignment=None, **options):
    """Writes the tiny Granite's metadata with random weights, of which the matrices have `kind`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    reader, random = gguf.GGUFReader(CONVERTED), np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "granitemoe", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, field in reader.fields.items():
        if key.startswith(("granitemoe.", "tokenizer.")):
            value, is_array = field.contents(), len(field.types) > 1
            value = WIDTHS.get(value, value) if isinstance(value, int) else value
            writer.add_key_value(key, value, field.types[0], field.types[1] if is_array else None)
    for tensor in reader.tensors:
        shape = [WIDTHS.get(size, size) for size in reversed(tensor.shape.tolist())]
        floats = random.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        own = Type.F32 if tensor.tensor_type == Type.F32 else kind
        writer.add_tensor(tensor.name, gguf.quantize(floats, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder that is laid out like the popular repositories."""
    folder = tmp_path_factory.mktemp("models")
    write(folder / Q8)
    write(folder / "UD-Q4_0/tiny-UD-Q4_0.gguf", Type.Q4_0, split_max_tensors=12)
    for name in ["mmproj-F16.gguf", "imatrix_unsloth.gguf", "README.md"]:
        (folder / name).write_text("This is no model.")
    return folder


@pytest.fixture
def copy(models, tmp_path):
    return shutil.copytree(models, tmp_path / "copy")


@pytest.fixture
def hub(copy):
    with Hub(copy) as hub:
        yield hub


def served(model, *flags, env=None):
    with serve(model, *flags, env=env) as node:
        return answer(node.ready())


@pytest.fixture(scope="module")
def q8(models):
    return served(models / Q8)


@pytest.fixture(scope="module")
def q4(tmp_path_factory):
    """The answer of the split model's weights in one file, which has no extension."""
    return served(write(tmp_path_factory.mktemp("whole") / "sha256-0", Type.Q4_0))


def refused(model, *flags, env=None):
    return refusal("serve", "--port=0", "--model", model, *flags, env=env)


def plan(model, *flags, env=None):
    result = run("plan", "--model", model, "--memory=1GB", "--json", *flags, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def patch(path, offset, form, *values):
    data = bytearray(path.read_bytes())
    struct.pack_into(form, data, offset, *values)
    path.write_bytes(data)


def after(path, name):
    """Returns the offset of what follows a key or a tensor's name."""
    return path.read_bytes().index(struct.pack("<Q", len(name)) + name.encode()) + 8 + len(name)


def test_the_layout_of_the_files_changes_no_answer(models, q8, q4, tmp_path):
    assert served(models / Q4) == q4 != q8
    aligned = write(tmp_path / "aligned.gguf", alignment=4096)
    patch(aligned, 4, "<I", 2)
    assert served(aligned) == q8
    write(tmp_path / "split/a.gguf", split_max_tensors=20, small_first_shard=True)
    assert served(tmp_path / "split") == q8


def test_a_file_is_served_by_its_name_and_leaves_nothing_behind(copy, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    before, env = sorted(copy.rglob("*")), {"TMPDIR": str(scratch)}
    with Node("serve", "--model", copy / Q8, "--port=0", env=env) as node:
        [model] = node.ready().client().models.list()
        messages = [{"role": "user", "content": "Hello"}]
        node.client().chat.completions.create(model=model.id, messages=messages, max_tokens=2)
        assert f"{copy / Q8} (stored)" in run("status", "--url", node.url).stdout
        assert sorted(copy.rglob("*")) == before and not [*scratch.iterdir()]


def test_a_router_needs_no_writable_temporary_folder(models, q8):
    assert served(models / Q8, env={"TMPDIR": "/dev/null"}) == q8


def test_a_folder_with_several_models_asks_for_one(models, copy):
    assert f"Q8_0, UD-Q4_0; choose one, as in --model {copy}:Q8_0" in refused(copy)
    assert "it has no Q5_K_M, but it has Q8_0, UD-Q4_0;" in refused(f"{copy}:Q5_K_M")
    assert plan(f"{copy}:ud-q4_0") == plan(models / Q4) != plan(models / Q8)
    (copy / Q8).unlink()
    assert plan(copy) == plan(models / Q4)
    shutil.copytree(TINY, copy, dirs_exist_ok=True)
    assert plan(copy) == plan(TINY)


def test_wrong_parts_are_named(copy):
    assert f"part 2 of 3 of a split model; give the first part, {Path(Q4).name}" in refused(
        copy / SECOND
    )
    renamed = shutil.copy(copy / Q4, copy / "renamed.gguf")
    assert "whose name must end in -00001-of-00003.gguf" in refused(renamed)
    shutil.copy(copy / Q4.replace("00001", "00003"), copy / SECOND)
    assert "it is named as part 2 of 3, but it is part 3 of 3" in refused(copy / Q4)
    (copy / SECOND).unlink()
    assert f"part 2 of 3 is missing: {Path(SECOND).name}" in refused(copy / Q4)
    assert "there is no such file" in refused(copy / "absent.gguf")
    assert "it is a file, which has no revisions" in refused(copy / Q8, "--revision=main")


TENSOR, TOKENS = "blk.1.attn_q.weight", "tokenizer.ggml.tokens"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
DAMAGE = {
    "it is cut off: it has": lambda it: it.write_bytes(it.read_bytes()[:-100]),
    "it is cut off within its header": lambda it: it.write_bytes(it.read_bytes()[:1000]),
    "it is a Git LFS pointer": lambda it: it.write_text(POINTER),
    "it is not a GGUF file": lambda it: it.write_text("<!doctype html>"),
    "it is big-endian": lambda it: write(it, Type.F32, endianess=gguf.GGUFEndian.BIG),
    "it has GGUF version 1": lambda it: patch(it, 4, "<I", 1),
    f"it has {2**60} tensors": lambda it: patch(it, 8, "<Q", 2**60),
    f"it has {2**60} keys": lambda it: patch(it, 16, "<Q", 2**60),
    f"it has {2**40} items in {TOKENS}": lambda it: patch(it, after(it, TOKENS) + 8, "<Q", 2**40),
    "its header exceeds": lambda it: patch(it, after(it, TOKENS) + 16, "<Q", 2**64 - 1),
    f"{TENSOR} has 5 dimensions": lambda it: patch(it, after(it, TENSOR), "<I", 5),
    f"{TENSOR} has the shape": lambda it: patch(it, after(it, TENSOR) + 4, "<2Q", 2**32, 2**32),
    f"{TENSOR} has rows of 48": lambda it: patch(it, after(it, TENSOR) + 4, "<Q", 48),
    f"{TENSOR} is stored as TQ1_0": lambda it: patch(it, after(it, TENSOR) + 20, "<I", Type.TQ1_0),
    f"{TENSOR} has the offset 7": lambda it: patch(it, after(it, TENSOR) + 24, "<Q", 7),
    f"{TENSOR} overlap": lambda it: patch(it, after(it, TENSOR) + 24, "<Q", 0),
    f"{TENSOR} twice": lambda it: it.write_bytes(it.read_bytes().replace(b"2.attn_q", b"1.attn_q")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_refused_with_the_cause(copy, cause):
    DAMAGE[cause](copy / Q8)
    line = refused(copy / Q8)
    assert cause in line and Q8 in line


def test_plan_and_bench_need_only_the_header(models, copy):
    reader = gguf.GGUFReader(models / Q8)
    (copy / Q8).write_bytes((models / Q8).read_bytes()[: reader.data_offset])
    stored = sum(int(it.n_bytes) for it in reader.tensors if "_exps" in it.name)
    assert stored <= plan(copy / Q8)["expert_bytes"] <= 1.05 * stored
    assert plan(copy / Q8, "--weights=bf16")["expert_bytes"] > 1.8 * stored
    sizes = ("--prompt-tokens=8", "--output-tokens=2", "--rounds=1", "--threads=1")
    assert "random stored weights" in run("bench", "--config", copy / Q8, *sizes).stdout


def test_eval_measures_what_the_files_store_and_compress_refuses_them(models, tmp_path):
    (text := tmp_path / "text.txt").write_text((ROOT / "LICENSE").read_text()[:200])

    def divergence(*flags):
        figures = eval_figures("--model", models / Q8, "--text", text, "--chunk-length=64", *flags)
        [figure] = (it for (_, measure), it in figures.items() if measure.startswith("KL"))
        return figure["value"]

    assert divergence("--reference", models / Q8) == 0 < divergence("--reference", models / Q4)
    compress = ("compress", "--model", models / Q8, "--format=q4", "--out", tmp_path / "out")
    assert "compress needs the safetensors original" in refusal(*compress)


def test_an_adapter_changes_a_gguf_model_as_it_does_the_original():
    def logprobs(model):
        with serve(model, "--weights=bf16", f"--adapter=a={FIXTURES / 'adapters/granite'}") as node:
            create = node.ready().client().completions.create
            reply = create(model="a", prompt=[*range(20)], max_tokens=1, echo=True, logprobs=0)
            return reply.choices[0].logprobs.token_logprobs[1:20]

    assert logprobs(CONVERTED) == pytest.approx(logprobs(TINY), abs=0.02)


def test_a_repository_is_listed_and_only_the_chosen_model_is_downloaded(hub, q4, tmp_path):
    env, model = on_disk(hub, tmp_path), f"{REPOSITORY}:ud-q4_0"
    info = hf.HfApi(endpoint=hub.url, token=False).model_info(REPOSITORY, revision="main")
    assert info.sha == COMMIT and {Q4, Q8} < {it.rfilename for it in info.siblings}
    asks = f"Q8_0, UD-Q4_0; choose one, as in --model {REPOSITORY}:Q8_0"
    assert asks in refused(REPOSITORY, env=env)
    # Some of these repositories also have the original's config.
    shutil.copy(TINY / "config.json", hub.folder)
    assert asks in refused(REPOSITORY, env=on_disk(hub, tmp_path / "other"))
    assert "at v9: the hub has no such revision" in refused(model, "--revision=v9", env=env)
    assert hub.weight_bytes == 0

    assert served(model, env=env) == q4
    report = hf.scan_cache_dir(tmp_path / "hub")
    [revision] = next(iter(report.repos)).revisions
    parts = {path.name for path in (hub.folder / Q4).parent.iterdir()}
    assert not report.warnings and {it.file_name for it in revision.files} == parts

    hub.is_down, hub.requests = True, 0
    assert served(model, f"--revision={COMMIT}", env=env) == q4 and hub.requests == 0
    assert served(model, env=env) == q4 and hub.requests == 1


def test_what_the_hubs_own_client_has_cached_is_used_in_place(hub, q8, tmp_path, monkeypatch):
    monkeypatch.setattr(hf.constants, "HF_HUB_DISABLE_XET", True)
    options = {"endpoint": hub.url, "cache_dir": tmp_path / "hub", "token": False}
    path, env = Path(hf.hf_hub_download(REPOSITORY, Q8, **options)), on_disk(hub, tmp_path)
    hub.weight_bytes = hub.requests = 0
    assert served(REPOSITORY, env=env | {"HF_HUB_OFFLINE": "1"}) == q8 and hub.requests == 0
    assert served(f"{REPOSITORY}:Q8_0", env=env) == q8 and hub.weight_bytes == 0
    patch(path, path.stat().st_size // 2, "<Q", 1)
    assert served(f"{REPOSITORY}:Q8_0", env=env) == q8 and hub.weight_bytes == path.stat().st_size


def test_plan_fetches_only_the_header_and_bad_files_on_the_hub_are_named(hub, models, tmp_path):
    assert plan(f"{REPOSITORY}:Q8_0", env=on_disk(hub, tmp_path / "a")) == plan(models / Q8)
    assert hub.storage.requests == 1 and hub.weight_bytes < 20_000
    assert not hf.scan_cache_dir(tmp_path / "a/hub").warnings
    (hub.folder / Q8).write_bytes((models / Q8).read_bytes()[:-100])
    (hub.folder / SECOND).unlink()
    env = on_disk(hub, tmp_path / "b")
    assert "it is cut off" in refused(f"{REPOSITORY}:Q8_0", env=env)
    missing = f"{SECOND} at {COMMIT}: the hub has no such file"
    assert missing in refused(f"{REPOSITORY}:UD-Q4_0", env=env)


def test_safetensors_come_first_and_need_no_list_of_files(hub, tmp_path):
    shutil.copytree(TINY, hub.folder, dirs_exist_ok=True)
    assert plan(REPOSITORY, env=on_disk(hub, tmp_path / "a")) == plan(TINY)
    hub.has_api = False
    assert plan(REPOSITORY, env=on_disk(hub, tmp_path / "b")) == plan(TINY)


def test_nodes_fetch_their_own_ranges_and_never_mix_quantizations(cluster, hub, q8, q4, tmp_path):
    cluster.etcd()
    disks = {role: on_disk(hub, tmp_path / role) for role in ["router", "track", "expert"]}
    router = cluster.router(f"{REPOSITORY}:Q8_0", "--replicas=1", env=disks["router"])
    router.wait_for_log("waiting for a track")
    header, tensors = hub.weight_bytes, gguf.GGUFReader(hub.folder / Q8).tensors
    experts = sum(int(it.n_bytes) for it in tensors if "_exps" in it.name)
    others = sum(int(it.n_bytes) for it in tensors) - experts
    track = cluster.node("track", "--threads=1", env=disks["track"]).ready()
    assert header < 20_000 and hub.weight_bytes <= 2 * header + 1.3 * others
    before = hub.weight_bytes
    expert = cluster.node("expert", "--threads=1", env=disks["expert"])
    assert answer(router.ready()) == q8 and hub.weight_bytes - before == header + experts
    assert hub.resolver.requests < 10

    # A router starts again at the cluster's commit, though the branch has moved.
    router.kill()
    hub.main = "1" * 40
    router = cluster.router(f"{REPOSITORY}:q8_0", "--replicas=1", env=disks["router"])
    assert answer(router.ready()) == q8

    # The same commit and caches then serve another quantization.
    for node in router, track, expert:
        node.kill()
    joining = ("--cluster=other", "--threads=1")
    flags = ("--cluster=other", "--replicas=1", f"--revision={COMMIT}")
    router = cluster.router(f"{REPOSITORY}:UD-Q4_0", *flags, env=disks["router"])
    cluster.node("track", *joining, env=disks["track"])
    expert = cluster.node("expert", *joining, env=disks["expert"])
    wait_until_settled(router, [expert], 1)
    assert answer(router) == q4 and not expert.metric("shards_loaded_total", **{"from": "cache"})


def test_a_node_refuses_another_file_at_the_clusters_path(cluster, copy):
    cluster.etcd()
    cluster.router(copy / Q8).wait_for_log("waiting for a track")
    # Releases that know no GGUF refuse this setting by name.
    config = json.loads(json.loads(cluster.etcd_contents()["/trackyard/default/model"])["config"])
    assert config["quantization_config"] == {"quant_method": "gguf"}
    write(copy / Q8, Type.Q4_0)
    assert "but the cluster serves sha256:" in refusal("track", *cluster.join_flags)
    (copy / Q8).unlink()
    assert "this machine has no such file" in refusal("track", *cluster.join_flags)


def test_private_mode_checks_every_part(machine, copy, q4):
    policy = machine.policy(copy / Q4)
    with machine.serving(copy / Q4, policy) as (_, proxy):
        assert answer(proxy) == q4
    patch(copy / SECOND, (copy / SECOND).stat().st_size // 2, "<Q", 1)
    line = refused(copy / Q4, *machine.flags(policy))
    assert f"{SECOND}: the weights check failed" in line
