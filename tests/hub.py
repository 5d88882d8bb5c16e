"""A hub on loopback with one repository, which counts what it sends and can go down."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self

REPOSITORY = "maker/tiny"
COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self, folder: Path, address: str = "127.0.0.1") -> None:
        super().__init__((address, 0), Handler)
        self.folder, self.main = folder, COMMIT
        self.url = f"http://{address}:{self.server_port}"
        self.tokens: set[str | None] = set()
        self.is_down = self.ignores_ranges = False
        self.requests = self.weight_bytes = 0

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def log_message(self, *_: object) -> None:
        pass

    def do_HEAD(self) -> bytes:
        hub = self.server
        hub.requests += 1
        path = hub.folder / self.path.rpartition("/")[2]
        hub.tokens.add(self.headers["Authorization"])
        status, body = 404, b""
        headers = {"X-Repo-Commit": COMMIT if COMMIT in self.path else hub.main}
        if hub.is_down:
            status = 503
        elif self.path.startswith(f"/{REPOSITORY}/resolve/") and path.is_file():
            status, body = 200, path.read_bytes()
            headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
            if "Range" in self.headers and not hub.ignores_ranges:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                status, body = 206, body[first : last + 1]
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self) -> None:
        body = self.do_HEAD()
        self.server.weight_bytes += len(body) * self.path.endswith(".safetensors")
        self.wfile.write(body)
