"""Relays UDP to a port on loopback, with a delay each way: delay.py LISTEN TARGET MILLISECONDS"""

import select
import socket
import sys
import time
from collections import deque
from pathlib import Path

HOST = "127.0.0.1"
Address = tuple[str, int]


def relay(listen: int, target: int, delay_seconds: float) -> None:
    front = socket.socket(type=socket.SOCK_DGRAM)
    front.bind((HOST, listen))
    # Each client gets its own socket, so that the target can tell them apart.
    backs: dict[Address, socket.socket] = {}
    clients: dict[socket.socket, Address] = {}
    held: deque[tuple[float, socket.socket, bytes, Address]] = deque()
    while True:
        wait = max(0.0, held[0][0] - time.monotonic()) if held else None
        for ready in select.select([front, *clients], [], [], wait)[0]:
            (packet, sender), due = ready.recvfrom(65536), time.monotonic() + delay_seconds
            if ready is not front:
                held.append((due, front, packet, clients[ready]))
                continue
            if sender not in backs:
                backs[sender] = socket.socket(type=socket.SOCK_DGRAM)
                clients[backs[sender]] = sender
            held.append((due, backs[sender], packet, (HOST, target)))
        while held and held[0][0] <= time.monotonic():
            _, through, packet, address = held.popleft()
            through.sendto(packet, address)


if __name__ == "__main__":
    # With the default slack, each timer would fire 50 µs late.
    Path("/proc/self/timerslack_ns").write_text("1")
    relay(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]) / 1000)
