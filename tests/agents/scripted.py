"""The real front end over a model that writes what a test tells it to."""

import importlib.metadata
import json
import shutil
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import hf_hub_download

from ..harness import BINARY, GRANITE, Node

NAMES = ("m", "claude-*", "gpt-*")
# Granite's template writes calls as JSON, and Qwen3-Coder's with a tag for each argument.
TEMPLATES = ["granite", "qwen3_coder_next"]
TEXT_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]


class Model:
    """A scripted model, which gives its answers in turn and keeps the prompts."""

    node: Node

    def __init__(self, template: str) -> None:
        self.template = template
        self.answers: deque[str] = deque()
        self.prompts: list[str] = []

    def call(self, function: str, /, **arguments: object) -> str:
        if self.template == "granite":
            calls = [{"name": function, "arguments": arguments}]
            return "<|tool_call|>" + json.dumps(calls, ensure_ascii=False)
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        tags = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
        # The real model often leaves the opening <tool_call> out.
        return f"<function={function}>\n{tags}</function>\n</tool_call>"

    @contextmanager
    def answering(self, *answers: str) -> Iterator[list[str]]:
        """Yields the list of the prompts, which must be one for each answer in the end."""
        self.answers, self.prompts = deque(answers), []
        yield self.prompts
        assert len(self.prompts) == len(answers), self.prompts[-1][-2000:]

    def refusals(self) -> dict[str, float]:
        """The requests that have failed, by route and status."""
        counts = self.node.samples("http_requests_total")
        named = {f"{it.labels['route']} {it.labels['status']}": it.value for it in counts}
        return {k: v for k, v in named.items() if not k.endswith(" 200")}


def write_checkpoint(folder: Path, template: str) -> None:
    for name in TEXT_FILES:
        shutil.copyfile(hf_hub_download(GRANITE, name), folder / name)
    if template != "granite":
        trl = importlib.metadata.distribution("trl")
        source = str(trl.locate_file(f"trl/chat_templates/{template}.jinja"))
        shutil.copyfile(source, folder / "chat_template.jinja")


@contextmanager
def scripted(folder: Path, template: str, context_tokens: int = 131_072) -> Iterator[Model]:
    model = Model(template)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            model.prompts.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()
            self.wfile.write((model.answers.popleft() if model.answers else "Unasked.").encode())

        def log_message(self, *_: object) -> None:
            pass

    write_checkpoint(folder, template)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, binary = f"http://127.0.0.1:{server.server_port}", BINARY.parent / "examples/scripted"
        with Node(folder, context_tokens, url, *NAMES, binary=binary) as model.node:
            yield model
            assert "the script has failed" not in model.node.log()
        server.shutdown()
