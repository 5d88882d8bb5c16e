"""One client cannot take the service down. The router aborts if it takes 1 GiB more than at rest.
`benches/clients.py` has the same cases at their full sizes, with their timing."""

import json
import select
import socket
from contextlib import suppress

import pytest

from . import hostile
from .harness import wait_until
from .hostile import MIB, long_text, one_token, post_together
from .stalling import COMPLETIONS, HEAVY, Stalling, choices, head

# This request's answer is far larger than the sockets' buffers, and takes a while to generate.
LONG = {"prompt": "Hi", "n": 8, "max_tokens": 700, "logprobs": 20, "seed": 1, "ignore_eos": True}


@pytest.fixture
def router(cluster):
    with hostile.capped_router(cluster) as router:
        yield router


@pytest.fixture
def clients(router):
    with Stalling(router.url) as clients:
        yield clients
        assert one_token(router) == 200


def is_closed(connection):
    waiting = select.poll()
    waiting.register(connection, select.POLLRDHUP)
    return bool(waiting.poll(0))


def test_nested_arrays_are_refused_without_being_built(clients):
    assert post_together(clients, COMPLETIONS, [hostile.nested_arrays(32 * MIB)] * 2) == [413] * 2
    assert post_together(clients, "/detokenize", [hostile.nested_arrays(4 * MIB)] * 4) == [413] * 4


def test_a_long_text_is_tokenized_in_little_memory_while_others_are_answered(router, clients):
    body = long_text("a b,")
    first, *rest = (clients.post("/tokenize", body) for _ in range(8))
    assert one_token(router) == 200
    assert len(select.select([it.connection for it in rest], [], [], 0)[0]) < len(rest)
    status, answer = first.finish()
    assert status == 200 and len(json.loads(answer)["tokens"]) == len(json.loads(body)["prompt"])


def test_unfinished_requests_give_way(clients):
    clients.partial_bodies(40, 30 * MIB)
    clients.partial_headers(2000, 400_000)
    clients.partial_bodies(9000)
    # There is room for a large body too, once the others have stalled for a moment.
    padded = b'{"tokens": [1]}'.ljust(4 * MIB)
    wait_until(lambda: clients.post("/detokenize", padded).status() == 200, "room for a body")


def test_headers_have_a_limit(clients):
    def status(size):
        sent = b"GET /healthz HTTP/1.1\r\nX-Filler: " + b"a" * size + b"\r\n\r\n"
        return clients.send(sent).recv(12)[9:]

    assert (status(32_000), status(70_000)) == (b"200", b"431")


def test_streams_that_are_not_read_leave_the_track_and_go_on_later(router, clients):
    body = LONG | {"stream": True}
    expected = choices(clients.post(COMPLETIONS, body).finish())
    paused = clients.post(COMPLETIONS, body)
    clients.never_read(body | {"n": 64, "max_tokens": 4000}, 3)
    router.wait(lambda: router.metric("num_requests_paused") >= 3 * 64, "the streams had paused")
    router.wait(lambda: router.metric("num_requests_running") == 0, "the track was idle")
    assert one_token(router) == 200
    assert choices(paused.finish()) == expected


def test_the_longest_stalled_of_many_large_bodies_is_closed_first(clients):
    small = clients.send(head(COMPLETIONS, 100))
    large = [clients.send(head(COMPLETIONS, 32 * MIB) + b" " * (30 * MIB)) for _ in range(12)]
    # A body that finds no room is thrown away as it arrives, so the rest are sent until one does.
    wait_until(lambda: clients.partial_bodies(1, 30 * MIB) or is_closed(large[0]), "an eviction")
    assert not is_closed(large[-1]) and not is_closed(small)


def test_memory_that_clients_have_freed_goes_back_to_the_system(router, clients):
    def added_bytes():
        return router.memory_bytes() - resting

    resting = router.memory_bytes()
    with Stalling(router.url) as flood:
        # Connections that stay lie between those that go, so the heap cannot simply shrink.
        for _ in range(40):
            flood.partial_headers(100)
            clients.idle(1)
        router.wait(lambda: added_bytes() > 120 * MIB, "the flood was read")
    padded = b"{}".ljust(8 * MIB)
    router.wait(
        lambda: clients.post("/tokenize", padded).status() and added_bytes() < 100 * MIB,
        "the memory was returned",
        seconds=15,
    )


def test_downloads_count_against_the_memory_for_clients(cluster):
    host = cluster.enter_context(socket.create_server(("127.0.0.1", 0)))
    host.settimeout(60)
    address = f"127.0.0.1:{host.getsockname()[1]}"
    part = {"type": "file", "file": {"file_data": f"http://{address}/a.pdf"}}
    body = {"messages": [{"role": "user", "content": [part]}]}
    with (
        hostile.capped_router(cluster, "--fetch-host", address) as router,
        Stalling(router.url) as clients,
    ):
        requests = [clients.post("/v1/chat/completions", body) for _ in range(60)]
        downloads = [clients.enter_context(host.accept()[0]) for _ in requests]
        for download in downloads:
            with suppress(ConnectionError):
                download.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + bytes(19 * MIB))
        assert one_token(router) == 200
        for download in downloads:
            download.close()
        assert {request.status() for request in requests} == {400, 429}


def test_a_router_that_is_short_of_descriptors_closes_idle_connections(cluster):
    with (
        hostile.capped_router(cluster, under=["prlimit", "--nofile=256"]) as router,
        Stalling(router.url) as clients,
    ):
        body = HEAVY | {"n": 4, "seed": 1}
        expected = choices(clients.post(COMPLETIONS, body).finish())
        paused = clients.post(COMPLETIONS, body)
        assert paused.status() == 200
        clients.idle(1000)
        assert one_token(router) == 200
        assert choices(paused.finish()) == expected
        assert "Too many open files" not in router.log()
