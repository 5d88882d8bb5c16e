"""What one careless or hostile client can do to a router, for its tests and its benchmark."""

import json
import resource
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from .harness import TINY, Cluster, Node, request
from .stalling import COMPLETIONS, Stalling

GIB, MIB = 1 << 30, 1 << 20


def one_token(node: Node) -> int:
    return request(node.url + COMPLETIONS, b'{"prompt": "Hi", "max_tokens": 1}')[0]


@contextmanager
def capped_router(
    cluster: Cluster, *flags: object, under: Sequence[object] = (), cap_bytes: int = GIB
) -> Iterator[Node]:
    """A router that aborts if it allocates `cap_bytes` more than at rest, and a track of its own.

    RLIMIT_DATA needs no root. It is stricter than a limit on resident memory, since it also counts
    pages that were never touched, and those that the allocator has returned from within its heap.
    """
    cluster.etcd()
    naming = ("--model", TINY, "--served-model-name=m", "--port=0", "--replicas=1")
    router = cluster.node("router", *naming, *flags, under=under)
    cluster.node("track", "--threads=1")
    cluster.node("expert", "--threads=1")
    assert one_token(router.ready()) == 200
    most = router.memory_bytes("VmData") + cap_bytes
    resource.prlimit(router.process.pid, resource.RLIMIT_DATA, (most, most))
    yield router


def post_together(clients: Stalling, path: str, bodies: Sequence[bytes]) -> list[int]:
    """Sends the bodies at once, and returns the statuses with the answers unread."""
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: clients.post(path, body).status(), bodies))


def encoded(**body: Any) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def nested_arrays(size_bytes: int) -> bytes:
    nest = b"[" * 100 + b"]" * 100 + b","
    return b'{"prompt":[' + nest * (size_bytes // len(nest) - 1) + b"0]}"


def long_text(unit: str, size_bytes: int = 4 * MIB - 100, **more: object) -> bytes:
    return encoded(prompt=unit * (size_bytes // len(unit)), **more)


def with_schema(**schema: object) -> bytes:
    """Returns a body with a fresh salt, since equal grammars of one salt are checked only once."""
    form = {"type": "object", **schema}
    return encoded(prompt="a", max_tokens=1, guided_json=form, cache_salt=uuid.uuid4().hex)


def optional_properties() -> bytes:
    return with_schema(properties={f"p{index}": {"type": "integer"} for index in range(16_000)})


def all_of_any_of() -> bytes:
    choices = [{"anyOf": [{"required": [f"{it}{index}"]} for it in "abcd"]} for index in range(12)]
    return with_schema(allOf=choices)
