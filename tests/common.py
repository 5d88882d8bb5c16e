"""The tiny checkpoints, and requests whose answers tests compare."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

from .harness import FIXTURES, TINY, run

TINY_LAYERS, TINY_EXPERTS, TINY_TOP_K = 3, 7, 3
TINY_PAGE_BYTES = 9600
VARIANTS = range(6)
PENALTIES = {"frequency_penalty": 0.3, "presence_penalty": 0.2, "repetition_penalty": 1.1}
STREAMED = [
    {"prompt": list(range(seed, 60 + seed)), "max_tokens": 90 + 10 * seed, "seed": seed, **options}
    for seed, options in enumerate(
        [
            {"temperature": 0},
            {"top_p": 0.9, "echo": True},
            PENALTIES,
            {"top_k": 20, **PENALTIES},
            {},
        ]
    )
]


def reference(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def complete(node, prompt, **options):
    options = {"logprobs": 3, "extra_body": {"ignore_eos": True}, **options}
    return node.client().completions.create(model="m", prompt=prompt, **options).choices[0]


def answer(node, variant=0):
    """Returns the choice of a sampled request with every setting on, with exact floats."""
    choice = complete(
        node,
        reference("granitemoe-bf16")["tokens"][: 70 + 7 * variant],
        max_tokens=60,
        echo=True,
        seed=variant,
        temperature=0.9,
        top_p=0.95,
        frequency_penalty=0.3,
        presence_penalty=0.2,
        logit_bias={"65": 1.5},
        extra_body={"ignore_eos": True, "top_k": 100, "min_p": 0.001, "repetition_penalty": 1.1},
    )
    return choice.model_dump()


def together(node):
    with ThreadPoolExecutor(len(VARIANTS)) as pool:
        return list(pool.map(lambda variant: answer(node, variant), VARIANTS))


def copy_of_tiny(folder, model=TINY):
    return shutil.copytree(model, folder / "model")


def edit_config(model, **changes):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensor(model, name, edit):
    """Replaces a tensor's bytes with `edit(bytes)`."""
    path = model / "model.safetensors"
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    first, last = (start + at for at in json.loads(data[8:start])[name]["data_offsets"])
    data[first:last] = edit(data[first:last])
    path.write_bytes(data)


def refusal(*arguments, env=None):
    result = run(*arguments, "--log", "warn", env=env)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def eval_figures(*flags, env=None):
    """Runs `eval`, and returns its figures by task and measure."""
    result = run("eval", "--json", *flags, env=env)
    assert result.returncode == 0, result.stderr
    return {(it["task"], it["measure"]): it for it in json.loads(result.stdout)["figures"]}
