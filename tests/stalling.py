"""Clients that stop sending or reading, for a node that the caller has started on loopback."""

import http.client
import json
import resource
import socket
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

COMPLETIONS = "/v1/completions"
# A small request with a large answer: about 20 MB for the tiny model.
HEAVY = {
    "prompt": list(range(1, 251)),
    "n": 128,
    "echo": True,
    "logprobs": 20,
    "max_tokens": 1,
    "stream": True,
}


def head(path: str, length: int) -> bytes:
    return f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n".encode()


def choices(answer: tuple[int, bytes]) -> list[Any]:
    """The choices of a complete answer, or for a stream each choice's chunks in order."""
    status, body = answer
    assert status == 200, body
    if body.startswith(b"{"):
        return list(json.loads(body)["choices"])
    assert body.endswith(b"data: [DONE]\n\n"), body[-500:]
    events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]
    return sorted((event["choices"][0] for event in events), key=lambda it: it["index"])


class Paused:
    """A request that has been sent, and whose answer has not been read."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def status(self) -> int:
        """Waits for the answer to begin, and reads none of it."""
        return int(self.connection.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL)[9:])

    def finish(self) -> tuple[int, bytes]:
        with http.client.HTTPResponse(self.connection) as response:
            response.begin()
            return response.status, response.read()


class Stalling(ExitStack):
    """A set of connections, each of which stays open until the set or the node closes it."""

    def __init__(self, url: str) -> None:
        super().__init__()
        address = urlsplit(url)
        assert address.hostname == "127.0.0.1", "stalling clients are for a test's own node"
        self.address = (address.hostname, address.port)
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def send(self, data: bytes) -> socket.socket:
        connection = self.enter_context(socket.socket())
        # A small buffer keeps the kernel from reading the answer in the client's place.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        connection.settimeout(120)
        connection.connect(self.address)
        # The node may close a connection whose headers are too long, or to make room.
        with suppress(ConnectionError):
            connection.sendall(data)
        return connection

    def post(self, path: str, body: dict[str, Any] | bytes) -> Paused:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return Paused(self.send(head(path, len(data)) + data))

    def never_read(self, body: dict[str, Any], count: int) -> list[Paused]:
        return [self.post(COMPLETIONS, body) for _ in range(count)]

    def idle(self, count: int) -> None:
        for _ in range(count):
            self.send(b"")

    def partial_headers(self, count: int, sent_bytes: int = 30_000) -> None:
        data = f"POST {COMPLETIONS} HTTP/1.1\r\nX-Filler: ".encode().ljust(sent_bytes, b"a")
        for _ in range(count):
            self.send(data)

    def partial_bodies(self, count: int, sent_bytes: int = 1, path: str = COMPLETIONS) -> None:
        data = head(path, sent_bytes + 1000) + b" " * sent_bytes
        for _ in range(count):
            self.send(data)
