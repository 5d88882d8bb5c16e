"""Stands between a proxy and its router, and changes what passes."""

import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

Change = Callable[[bytes], bytes]


class Relay(ThreadingHTTPServer):
    """An HTTP relay. Its changes and records are keyed by the last part of a route."""

    def __init__(self, router: str) -> None:
        super().__init__(("127.0.0.1", 0), Forward)
        self.router, self.url = router, f"http://127.0.0.1:{self.server_port}"
        self.change_request: dict[str, Change] = {}
        self.change_reply: dict[str, Change] = {}
        # The path, the request and the reply, as the router had them.
        self.last: dict[str, tuple[str, bytes, bytes]] = {}
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


def send(method: str, url: str, body: bytes) -> tuple[int, bytes]:
    try:
        call = urllib.request.Request(url, body, method=method)
        with urllib.request.urlopen(call, timeout=60) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


class Forward(BaseHTTPRequestHandler):
    server: Relay

    def log_message(self, *_: object) -> None:
        pass

    def do_POST(self) -> None:
        relay, kind = self.server, self.path.split("/")[-1]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = relay.change_request.get(kind, bytes)(body)
        status, reply = send(self.command, relay.router + self.path, body)
        relay.last[kind] = self.path, body, reply
        self.send_response(status)
        self.end_headers()
        self.wfile.write(relay.change_reply.get(kind, bytes)(reply))

    do_GET = do_POST
