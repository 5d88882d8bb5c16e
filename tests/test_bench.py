"""`bench --url`, against a running server."""

import json

from .common import refusal
from .harness import TINY, free_port, request, run, serve

SMALL = ("--prompt-tokens=40", "--output-tokens=9", "--rounds=2")


def test_it_sends_what_it_reports():
    with serve(TINY, "--api-key=secret") as node:
        url = ("bench", "--url", node.ready().url)
        assert "401" in refusal(*url)
        report = json.loads(
            run(*url, *SMALL, "--api-key=secret", "--concurrency=3", "--json").stdout
        )
        assert (report["requests"], report["streams"]) == (6, 3)
        for name, metric, tokens in [("prompt", "prompt", 240), ("output", "generation", 54)]:
            assert round(report[f"{name}_tokens_per_second"] * report["seconds"]) == tokens
            assert node.metric(f"{metric}_tokens_total") == tokens
        for name in ["first_token_ms", "per_token_ms"]:
            assert 0 < report[name]["p50"] <= report[name]["p99"] < 1000 * report["seconds"]
        text = run(*url, *SMALL, "--api-key=secret").stdout
        assert all(words in text for words in ["2 requests", "first token", "per token", "p99"])
        assert "4096" in refusal(*url, "--api-key=secret", "--prompt-tokens=5000")
        # guidellm asks this first.
        assert request(f"{node.url}/health")[0] == 200


def test_a_server_that_is_not_there_is_named():
    address = f"127.0.0.1:{free_port()}"
    assert f"cannot reach http://{address}" in refusal("bench", "--url", address)
