"""Puts Granite into the hub's cache, since the agents' tests run without a network."""

from ..harness import GRANITE, serve

if __name__ == "__main__":
    with serve(GRANITE) as node:
        node.ready()
