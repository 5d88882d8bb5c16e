"""Steady concurrent streams that must all end as they do without any fault."""

import itertools
import json
import threading
import time
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from .harness import Node, wait_until

Body = dict[str, Any]


@dataclass
class Stream:
    """A streamed answer's chunks, with their floats as text, and the time at which each came."""

    chunks: list[Any] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def read(self, url: str, body: Body) -> Self:
        sent = {"stream": True, "ignore_eos": True, "logprobs": 2, **body}
        url = f"{url}/v1/completions"
        with urllib.request.urlopen(url, json.dumps(sent).encode(), timeout=120) as response:
            for line in response:
                if line == b"data: [DONE]\n":
                    return self
                if line.startswith(b"data: "):
                    event = json.loads(line[6:], parse_float=str)
                    assert "choices" in event, event
                    self.times.append(time.monotonic())
                    self.chunks += event["choices"]
        raise AssertionError("the stream was cut off")


def undisturbed(node: Node, bodies: Sequence[Body]) -> list[tuple[Body, list[Any]]]:
    return [(body, Stream().read(node.url, body).chunks) for body in bodies]


class Streams:
    """Each of `count` clients sends the requests in turn, to `url` as it is at the time."""

    def __init__(self, url: str, cases: Sequence[tuple[Body, list[Any]]], count: int = 4) -> None:
        self.url, self.cases = url, cases
        self.streams: list[Stream] = []
        self.errors: list[str] = []
        self._ended = [0] * count
        self._stopping = False
        self._threads = [
            threading.Thread(target=self._run, args=[i], daemon=True) for i in range(count)
        ]

    def _run(self, client: int) -> None:
        for turn in itertools.count(client):
            if self._stopping:
                return
            (body, expected), stream = self.cases[turn % len(self.cases)], Stream()
            self.streams.append(stream)
            try:
                assert stream.read(self.url, body).chunks == expected, "a stream differs"
            except Exception as error:
                self.errors.append(f"{error} {getattr(error, 'read', str)()!r}")
                time.sleep(0.5)
            stream.chunks.clear()
            self._ended[client] += 1

    def wait(self, condition: Callable[[], object], what: str, seconds: float = 120) -> None:
        wait_until(lambda: self.errors or condition(), what, seconds)
        assert not self.errors, self.errors

    def flow(self) -> None:
        """Waits until every client has finished a request that it began after this call."""
        before = list(self._ended)
        self.wait(lambda: all(n > b + 1 for n, b in zip(self._ended, before, strict=True)), "flow")

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        self.wait(lambda: any(stream.times for stream in self.streams), "a first token")
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._stopping = True
        if not error_type:
            for thread in self._threads:
                thread.join()
            assert not self.errors, self.errors
