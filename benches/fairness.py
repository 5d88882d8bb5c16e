"""One key's first token on Granite, alone and beside 64 requests of another key."""

import json
import statistics
import time
import urllib.request
from contextlib import ExitStack
from http.client import HTTPResponse
from tempfile import NamedTemporaryFile

from tests.harness import GRANITE, Node, serve

from .workloads import NO_CACHE_OR_DRAFTS, passage

# Each flood has this many tokens in each prompt, and gets this many seconds to build up.
FLOODS = {"long prompts": (4000, 2), "long answers": (4, 4)}
PROMPT_TOKENS = [32, 1024]
ROUNDS = 3


def send(node: Node, key: str, tokens: int, max_tokens: int) -> HTTPResponse:
    body = {"prompt": passage(tokens), "max_tokens": max_tokens, "ignore_eos": True}
    sent = json.dumps(body | {"stream": max_tokens > 1}).encode()
    request = urllib.request.Request(f"{node.url}/v1/completions", sent, {"x-api-key": key})
    response: HTTPResponse = urllib.request.urlopen(request, timeout=600)
    return response


def first_token_seconds(node: Node, tokens: int) -> list[float]:
    seconds = []
    for _ in range(ROUNDS):
        began = time.monotonic()
        send(node, "light", tokens, 1).read()
        seconds.append(time.monotonic() - began)
        time.sleep(0.3)
    return seconds


def main() -> None:
    with NamedTemporaryFile("w") as keys:
        print("heavy heavy\nlight light", file=keys, flush=True)
        with serve(GRANITE, "--api-keys", keys.name, *NO_CACHE_OR_DRAFTS) as node:
            node.ready()
            usual = {n: statistics.median(first_token_seconds(node, n)) for n in PROMPT_TOKENS}
            print("| The flood | Prompt | Alone, s | Longest beside it, s | Bound, s |")
            for name, (flood_tokens, pause) in FLOODS.items():
                with ExitStack() as stack:
                    for _ in range(64):
                        stack.enter_context(send(node, "heavy", flood_tokens, 4000))
                    time.sleep(pause)
                    for tokens, alone in usual.items():
                        longest = max(first_token_seconds(node, tokens))
                        cells = f"{alone:.2f} | {longest:.2f} | {2 * alone + 1:.2f}"
                        print(f"| {name} | {tokens} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
