"""On real Granite, an agent's later requests must find its earlier prompt in the cache."""

import json
import threading
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ..harness import GRANITE, serve
from .clients import Claude, Codex

# A 1B model has nothing of use to say to an agent, and could say it for hours.
ANSWER_TOKENS = 6


@contextmanager
def shortening(node):
    """Passes requests on with a short limit on the answer, which ends the turn. Yields its address,
    and a list with each prompt's tokens and those of them that were cached."""
    counts = []
    names = ["prefix_cache_queries_total", "prefix_cache_hits_total"]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body["max_tokens" if "messages" in body else "max_output_tokens"] = ANSWER_TOKENS
            body["tool_choice"] = {"type": "none"} if "messages" in body else "none"
            before = [node.metric(name) for name in names]
            with urllib.request.urlopen(node.url + self.path, json.dumps(body).encode()) as answer:
                self.send_response(200)
                self.send_header("Content-Type", "text/event-stream")
                self.end_headers()
                for line in answer:
                    line = line.replace(b'"max_tokens"', b'"end_turn"')
                    self.wfile.write(line.replace(b"response.incomplete", b"response.completed"))
            counts.append([int(node.metric(n) - b) for n, b in zip(names, before, strict=True)])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", counts
        server.shutdown()


@pytest.mark.parametrize("kind", [Codex, Claude])
def test_later_turns_and_a_second_conversation_come_from_the_cache(kind, tmp_path):
    with serve(GRANITE, "--served-model-name=claude-*") as node, shortening(node.ready()) as seen:
        url, counts = seen
        client = kind(tmp_path, url)
        client.ask("Say which trains run.")
        client.ask("And on Sundays?", resumes=True)
        client.ask("And at night?", resumes=True)
        client.ask("What does a ticket cost?")
    first, second, third, other = counts
    print(f"{kind.__name__}: prompt and cached tokens {counts}")
    for (earlier, _), (_, cached) in [(first, second), (second, third), (first, other)]:
        assert cached >= 0.95 * earlier
