"""A hub on loopback with one repository, which counts what it sends and fails on demand.

The real hub answers `/REPOSITORY/resolve/REVISION/FILE` with a redirect that describes the file: a
relative one for a small file, and for weights one to a signed URL at its storage, which is another
origin. `test_hub.py` holds this one to what `huggingface_hub` expects. It has no Xet service.
Of the hub's API it has only the description of a repository, which lists the files.
"""

import hashlib
import json
import math
import re
import secrets
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

REPOSITORY = "maker/tiny"
FORMER_NAME = "maker/tiny-preview"
COMMIT = "c0ffee" + "0" * 34
RESOLVE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
RESOLVE_CACHE = re.compile(r"/api/resolve-cache/models/([^/]+/[^/]+)/([^/]+)/(.+)")
DESCRIPTION = re.compile(r"/api/models/([^/]+/[^/]+)/revision/([^/]+)()")
PIECE_BYTES = 1 << 14


@dataclass
class File:
    data: bytes
    is_large: bool
    # The digest is SHA-256 for a large file, and git's hash for a small one.
    digest: str
    xet_hash: str


@cache
def load(path: Path, _modified: int) -> File:
    data, is_large = path.read_bytes(), path.suffix in [".safetensors", ".gguf"]
    digest = hashlib.sha256(data) if is_large else hashlib.sha1(b"blob %d\0" % len(data) + data)
    return File(data, is_large, digest.hexdigest(), hashlib.sha256(digest.digest()).hexdigest())


class Origin(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub: "Hub", address: str, handler: type["Handler"]) -> None:
        super().__init__((address, 0), handler)
        self.hub, self.url = hub, f"http://{address}:{self.server_port}"
        self.requests = 0
        self.tokens: set[str | None] = set()


class Hub:
    def __init__(self, folder: Path, address: str = "127.0.0.1") -> None:
        self.folder, self.main = folder, COMMIT
        self.resolver = Origin(self, address, Resolver)
        self.storage = Origin(self, address, Storage)
        self.url = self.resolver.url
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.requests = self.weight_bytes = self.limited = 0

        self.is_down = self.ignores_ranges = False
        # Some mirrors serve files, and no API.
        self.has_api = True
        # The repository is gated if it has a token.
        self.token: str | None = None
        # The resolver takes `quota` requests in each window.
        self.quota, self.window_seconds = 3000, 300
        self.window_end, self.window_requests = 0.0, 0
        # Signed URLs expire by use instead of by time, so that tests can count on it.
        self.uses_of_a_link = math.inf
        self.links: dict[str, tuple[File, float]] = {}
        # After this many bytes of weights, a reply's connection closes or falls silent.
        self.breaks_after: int | None = None
        self.stalls_after: int | None = None
        self.bytes_per_second = math.inf
        # Replies with these files have a wrong last bit.
        self.corrupts: set[str] = set()

    def __enter__(self) -> Self:
        for origin in self.resolver, self.storage:
            threading.Thread(target=origin.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        for origin in self.resolver, self.storage:
            origin.shutdown()
            origin.server_close()

    def file(self, name: str) -> File | None:
        path = self.folder / name
        return load(path, path.stat().st_mtime_ns) if path.is_file() else None


def on_disk(hub: Hub, disk: Path, **more: object) -> dict[str, str]:
    """Returns the environment of a node that uses this hub, and has its caches in `disk`."""
    homes = {"HF_HOME": disk / "home", "HF_HUB_CACHE": disk / "hub", "XDG_CACHE_HOME": disk}
    env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "", "HF_HUB_OFFLINE": "0", **homes, **more}
    return {name: str(value) for name, value in env.items()}


class Handler(BaseHTTPRequestHandler):
    server: Origin
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        hub = self.server.hub
        with hub.lock:
            hub.requests += 1
            self.server.requests += 1
            self.server.tokens.add(self.headers["Authorization"])
        self.standing_headers: dict[str, object] = {}
        if hub.is_down:
            self.reply(503, {})
        else:
            self.answer(hub, urlsplit(self.path).path)

    do_HEAD = do_GET

    def answer(self, hub: Hub, path: str) -> None:
        raise NotImplementedError

    def reply(self, status: int, headers: Mapping[str, object]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": 0, **self.standing_headers, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def send_file(self, hub: Hub, name: str, file: File, headers: Mapping[str, object]) -> None:
        status, body, size = 200, file.data, len(file.data)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if asked and not hub.ignores_ranges:
            first, last = int(asked[1]), min(int(asked[2] or size), size - 1)
            if first >= size:
                return self.reply(416, {"Content-Range": f"bytes */{size}"})
            status, body = 206, body[first : last + 1]
            headers = {**headers, "Content-Range": f"bytes {first}-{last}/{size}"}
        if name in hub.corrupts:
            body = body[:-1] + bytes([body[-1] ^ 1])
        self.reply(status, {**headers, "Accept-Ranges": "bytes", "Content-Length": len(body)})
        if self.command == "GET":
            self.send_body(hub, body)

    def send_body(self, hub: Hub, body: bytes) -> None:
        self.wfile.write(body)


class Resolver(Handler):
    def is_limited(self, hub: Hub) -> bool:
        with hub.lock:
            if (now := time.monotonic()) >= hub.window_end:
                hub.window_end, hub.window_requests = now + hub.window_seconds, 0
            hub.window_requests += 1
            left = hub.quota - hub.window_requests
            hub.limited += left < 0
        policy = f'"fixed window";"resolvers";q={hub.quota};w={hub.window_seconds}'
        state = f'"resolvers";r={max(left, 0)};t={int(hub.window_end - now)}'
        self.standing_headers |= {"RateLimit": state, "RateLimit-Policy": policy}
        return left < 0

    def refuse(self, status: int, code: str, message: str) -> None:
        self.reply(status, {"X-Error-Code": code, "X-Error-Message": message})

    def describe(self, hub: Hub, commit: str) -> None:
        paths = sorted(path for path in hub.folder.rglob("*") if path.is_file())
        siblings = [{"rfilename": str(path.relative_to(hub.folder))} for path in paths]
        body = json.dumps({"id": REPOSITORY, "sha": commit, "siblings": siblings}).encode()
        self.reply(200, {"Content-Type": "application/json", "Content-Length": len(body)})
        self.send_body(hub, body)

    def answer(self, hub: Hub, path: str) -> None:
        if self.is_limited(hub):
            return self.reply(429, {})
        route = RESOLVE_CACHE.fullmatch(path) or RESOLVE.fullmatch(path)
        if description := DESCRIPTION.fullmatch(path):
            if not hub.has_api:
                return self.reply(404, {})
            route = description
        repository, revision, name = map(unquote, route.groups() if route else [""] * 3)
        if repository == FORMER_NAME:
            return self.reply(307, {"Location": path.replace(FORMER_NAME, REPOSITORY)})
        token = self.headers["Authorization"]
        if repository != REPOSITORY and token:
            return self.refuse(404, "RepoNotFound", "Repository not found")
        if repository != REPOSITORY:
            return self.reply(401, {"X-Error-Message": "Invalid username or password."})
        if hub.token and token != f"Bearer {hub.token}":
            return self.refuse(403 if token else 401, "GatedRepo", "Access is restricted.")
        commit = hub.main if revision in ["main", "refs/pr/1"] else revision
        if commit not in [COMMIT, hub.main]:
            return self.refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        if description:
            return self.describe(hub, commit)
        self.standing_headers["X-Repo-Commit"] = commit
        if not (file := hub.file(name)):
            return self.refuse(404, "EntryNotFound", "Entry not found")
        if RESOLVE_CACHE.fullmatch(path):
            return self.send_file(hub, name, file, {"ETag": f'"{file.digest}"'})
        self.standing_headers["X-Linked-ETag"] = f'"{file.digest}"'
        if not file.is_large:
            location = f"/api/resolve-cache/models/{REPOSITORY}/{commit}/{name}?etag={file.digest}"
            return self.reply(307, {"Location": location})
        signature = secrets.token_hex(16)
        hub.links[signature] = (file, hub.uses_of_a_link)
        headers = {
            "Location": f"{hub.storage.url}/{name}?Signature={signature}",
            "X-Linked-Size": len(file.data),
            "X-Xet-Hash": file.xet_hash,
            "Link": f'<{hub.url}/api/models/{REPOSITORY}/xet-read-token/{commit}>; rel="xet-auth"',
        }
        self.reply(302, headers)


class Storage(Handler):
    def answer(self, hub: Hub, path: str) -> None:
        signature = self.path.partition("?Signature=")[2]
        with hub.lock:
            file, uses = hub.links.get(signature, (None, 0))
            if file:
                hub.links[signature] = (file, uses - 1)
        if not file or uses <= 0:
            return self.reply(403, {})
        # This tag looks like a SHA-256, and is not the file's.
        self.send_file(hub, path[1:], file, {"ETag": f'"{file.xet_hash}"'})

    def send_body(self, hub: Hub, body: bytes) -> None:
        stalls_after = hub.stalls_after
        sent = body[: hub.breaks_after][:stalls_after]
        for start in range(0, len(sent), PIECE_BYTES):
            piece = sent[start : start + PIECE_BYTES]
            if hub.bytes_per_second < math.inf:
                time.sleep(len(piece) / hub.bytes_per_second)
            with hub.lock:
                hub.weight_bytes += len(piece)
            self.wfile.write(piece)
        if len(sent) < len(body):
            self.close_connection = True
            if stalls_after is not None:
                hub.closing.wait()
