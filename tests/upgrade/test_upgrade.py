"""A cluster of an earlier release is upgraded and rolled back, node by node, under streams."""

import os
from pathlib import Path

import pytest

from ..common import STREAMED
from ..harness import BINARY, FIXTURES, TINY, serve, wait_until_settled
from ..streams import Streams, undisturbed

EARLIER = Path(os.environ["EARLIER_BINARY"])
# This one is long enough for tracks to copy its pages.
LONG = {"prompt": list(range(100)) * 3, "max_tokens": 60, "seed": 9}


@pytest.mark.parametrize(("model", "size"), [(TINY, 1), (FIXTURES / "pt-moe", 2)])
def test_no_stream_notices(cluster, model, size):
    with serve(model) as node:
        cases = undisturbed(node.ready(), [STREAMED[0], STREAMED[3], LONG])

    def start(role, binary):
        naming = ("--model", model, "--served-model-name=m", "--port=0", "--tracks", size)
        return cluster.node(role, *(naming if role == "router" else ["--threads=1"]), binary=binary)

    def settle():
        wait_until_settled(router, experts, 2)
        router.wait(lambda: router.metric("tracks") >= 2, "two track groups were there")

    cluster.etcd()
    router = start("router", EARLIER)
    tracks = [start("track", EARLIER) for _ in range(2 * size)]
    experts = [start("expert", EARLIER) for _ in range(2)]
    settle()
    with Streams(router.url, cases, count=2) as streams:
        for binary, roles in [(BINARY, "track expert router"), (EARLIER, "router expert track")]:
            for role in roles.split():
                nodes = {"track": tracks, "expert": experts, "router": [router]}[role]
                for _ in nodes[:]:
                    old, new = nodes.pop(0), start(role, binary)
                    nodes.append(new)
                    if role == "router":
                        router, streams.url = new, new.ready().url
                        # Requests that were sent to the old address must arrive before it closes.
                        streams.flow()
                    else:
                        router.wait(
                            lambda n=new, r=router: n.id in str(r.status()), "it had joined"
                        )
                    old.stop()
                    settle()
                    streams.flow()
            if binary == BINARY:
                spoken = {node["wire_version"] for node in router.status()["nodes"]}
                assert spoken - {None} == {2}
