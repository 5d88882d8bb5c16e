"""lm-evaluation-harness against the server, as it comes: python -m benches.lm_eval

One task for each kind of request that it makes. Its perplexity must be the API's own.
"""

import argparse
import json
import math
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tests.harness import GRANITE, Node

LIMIT = 10
TASKS: dict[str, dict[str, Any]] = {
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["Question:"], "max_gen_toks": 32},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}\nThis question is about",
        "doc_to_choice": ["numbers", "zebras on Saturn"],
        "doc_to_target": 0,
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}}",
    },
}


def harness(program: Path, folder: Path, url: str, kind: str, *flags: str) -> Any:
    arguments = f"model={GRANITE},base_url={url},num_concurrent=4"
    command = [program, "--model", kind, "--model_args", arguments, "--include_path", folder]
    out = folder / kind
    subprocess.run(
        [*map(str, command), f"--limit={LIMIT}", f"--output_path={out}", *flags], check=True
    )
    return json.loads(next(out.glob("**/results*.json")).read_text())["results"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lm-eval", type=Path, default="lm_eval", help="the harness's program")
    parser.add_argument("--gsm8k", type=Path, required=True, help="its test.jsonl")
    options = parser.parse_args()
    data = {"dataset_path": "json", "test_split": "test"}
    files = {"dataset_kwargs": {"data_files": {"test": str(options.gsm8k.resolve())}}}
    with tempfile.TemporaryDirectory() as scratch, Node("serve", "--port=0") as node:
        folder, url = Path(scratch), f"{node.ready().url}/v1"
        for name, task in TASKS.items():
            (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | data | files | task))
        chat = ("local-chat-completions", "--tasks=generation", "--apply_chat_template")
        harness(options.lm_eval, folder, f"{url}/chat/completions", *chat)
        plain = ("local-completions", f"--tasks={','.join(TASKS)}")
        results = harness(options.lm_eval, folder, f"{url}/completions", *plain)
        texts = [
            json.loads(it)["question"] for it in options.gsm8k.read_text().splitlines()[:LIMIT]
        ]
        prompts = [f"<|end_of_text|>{text}" for text in texts]
        reply = node.client().completions.create(
            model=GRANITE, prompt=prompts, max_tokens=0, echo=True, logprobs=0
        )
    total = sum(sum((it.logprobs.token_logprobs or [])[1:]) for it in reply.choices if it.logprobs)
    bits = -total / math.log(2) / len("".join(texts).encode())
    found = results["rolling"]["bits_per_byte,none"]
    print(f"bits per byte: {found:.5f}, and from the API {bits:.5f}")
    assert math.isclose(found, bits, rel_tol=1e-4)


if __name__ == "__main__":
    main()
