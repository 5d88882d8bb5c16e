"""One server for a team: named keys, fair shares, HTTPS, web pages and the log of requests."""

import json
import ssl
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from .browser import chromium
from .common import copy_of_tiny, edit_config, refusal
from .harness import TINY, request, run, serve

BODY = {"prompt": "a secret " * 8, "max_tokens": 5, "ignore_eos": True}


def post(node, body=BODY, route="/v1/completions", key=None, context=None, **headers):
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    sent = urllib.request.Request(node.url + route, json.dumps(body).encode(), headers)
    try:
        return urllib.request.urlopen(sent, timeout=60, context=context)
    except urllib.error.HTTPError as error:
        return error


def status(*arguments, **options):
    with post(*arguments, **options) as response:
        response.read()
        return response.status


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "keys").write_text("ann key-of-ann\nbob key-of-bob\n")
    return path


def test_keys_follow_their_file(keys):
    with serve(TINY, "--api-keys", keys, "--api-key=key-of-all") as node:
        node.ready()

        def admitted():
            names = ["ann", "bob", "cat", "all"]
            return [name for name in names if status(node, key=f"key-of-{name}") == 200]

        assert admitted() == ["ann", "bob", "all"] and status(node) == 401
        keys.write_bytes("bob key-of-bob\r\ncat\tkey-of-cat".encode("utf-16"))
        node.wait_for_log("using the new API keys")
        assert admitted() == ["bob", "cat", "all"]
        keys.write_text("bob key-of-bob\nkey-of-ann\n")
        node.wait_for_log("keeping the old API keys: .*line 2")
        assert admitted() == ["bob", "cat", "all"]
        counts = {s.labels["key"]: s.value for s in node.samples("key_generation_tokens_total")}
        assert counts == {"ann": 5, "bob": 15, "cat": 10, "default": 15}
        assert "key-of" not in node.log() + request(f"{node.url}/metrics")[1]
    start = ("serve", "--model", TINY, "--port=0")
    assert "line 2: it has one word" in refusal(*start, "--api-keys", keys)
    assert "use --api-keys FILE" in refusal(*start, "--api-key=a,b")


def test_every_request_leaves_one_line_without_its_content(keys):
    with serve(TINY, "--api-keys", keys, "--log-format=json") as node:
        node.ready()
        ann = {"key": "key-of-ann"}
        with post(node, **ann) as response:
            tokens = json.load(response)["usage"]["prompt_tokens"]
        with post(node, BODY | {"n": 3}, **ann) as response:
            cached = json.load(response)["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert status(node, BODY | {"temperature": "secret"}, **ann) == 400
        assert status(node, BODY | {"model": "secret"}, **ann) == 404
        assert status(node, key="secret") == 401 and status(node, route="/secret") == 404
        assert status(node, BODY | {"stream": True}, **ann) == 200

        def lines():
            found = map(json.loads, node.log().splitlines())
            return [line for line in found if line["message"] == "a request ended"]

        node.wait(lambda: len(lines()) >= 7, "seven lines")
        shown = [(it.get("key"), it["route"], it["status"], it.get("cause")) for it in lines()]
        route = "/v1/completions"
        assert shown == [
            ("ann", route, 200, None),
            ("ann", route, 200, None),
            ("ann", route, 400, "Bad Request in `temperature`"),
            ("ann", route, 404, "model_not_found in `model`"),
            (None, route, 401, "the API key is wrong"),
            (None, "unmatched", 404, "Not Found"),
            ("ann", route, 200, None),
        ]
        counts = [
            [it[f"{kind}_tokens"] for kind in ["prompt", "cached", "generated"]] for it in lines()
        ]
        assert counts[:2] == [[tokens, 0, 5], [tokens, cached, 15]] and cached > 0
        assert node.metric("key_cached_tokens_total", key="ann") == 2 * cached
        assert {it["address"] for it in lines()} == {"127.0.0.1"} and "secret" not in node.log()


def test_one_keys_flood_leaves_another_its_place(keys, tmp_path):
    edit_config(model := copy_of_tiny(tmp_path), max_position_embeddings=1_000_000)
    flags = ("--api-keys", keys, "--max-running=4", "--max-waiting=12")
    with serve(model, *flags) as node, ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        node.ready()
        endless = {"prompt": "a", "max_tokens": 900_000, "ignore_eos": True, "stream": True}
        flood = pool.map(lambda _: post(node, endless, key="key-of-ann"), range(64))
        flood = [stack.enter_context(response) for response in flood]
        assert sorted(it.status for it in flood) == [200] * 16 + [429] * 48
        assert list(pool.map(lambda _: status(node, key="key-of-bob"), range(8))) == [200] * 8
        assert (
            node.metric("request_success_total") == 8 and node.metric("num_preemptions_total") > 0
        )


def certificate(folder, name):
    files = folder / f"{name}.crt", folder / f"{name}.key"
    flags = "-x509 -newkey rsa:2048 -nodes -days 1 -addext subjectAltName=IP:127.0.0.1"
    flags += f" -addext basicConstraints=critical,CA:FALSE -subj /CN={name}"
    command = ["openssl", "req", *flags.split(), "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    return files


def test_https_picks_up_a_renewed_certificate(tmp_path):
    (crt, key), (new_crt, new_key) = (certificate(tmp_path, name) for name in ["old", "new"])
    old, new = (ssl.create_default_context(cafile=path) for path in [crt, new_crt])
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    with serve(TINY, "--tls-cert", crt, "--tls-key", key) as node:
        node.wait_for_log(r"router-\w+ is ready")
        assert node.url.startswith("https://") and status(node, context=old) == 200
        assert status(node, BODY | {"stream": True}, context=old) == 200
        assert ": ready" in run("status", "--url", node.url, env={"SSL_CERT_FILE": str(crt)}).stdout
        code, text = request(node.url.replace("https", "http"))
        assert code == 400 and "takes HTTPS" in text

        crt.write_bytes(new_crt.read_bytes())
        node.wait_for_log("keeping the old HTTPS certificate: --tls-key does not go with")
        assert status(node, context=old) == 200
        key.write_bytes(new_key.read_bytes())
        node.wait_for_log("using the new HTTPS certificate")
        assert status(node, context=new) == 200
    swapped = refusal("serve", "--model", TINY, "--port=0", "--tls-cert", key, "--tls-key", crt)
    assert "--tls-cert holds no certificate" in swapped


@contextmanager
def website():
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


FETCH = """async ([url, body, options]) => {
    const answer = await fetch(url, {method: "POST", body, ...options}).catch(() => null);
    return answer && answer.status;
}"""


def test_only_a_listed_page_can_use_a_server_without_a_key():
    with (
        website() as listed,
        website() as other,
        serve(TINY, f"--cors-origin={listed}/") as node,
        chromium() as browser,
    ):
        page, url = browser.new_page(), f"{node.ready().url}/v1/completions"

        def fetch(origin, **options):
            page.goto(origin)
            return page.evaluate(FETCH, [url, json.dumps(BODY), options])

        headers = {"Content-Type": "application/json", "Authorization": "Bearer none"}
        assert fetch(other, mode="no-cors") in (0, None) and fetch(other, headers=headers) is None
        assert node.metric("http_requests_total", status="403") == 1
        # A domain that has been pointed at this machine is its own origin.
        assert status(node, Origin="http://evil.example", Host="evil.example") == 403
        assert status(node, Origin="null") == 403
        assert node.metric("generation_tokens_total") == 0
        assert fetch(listed, headers=headers) == fetch(node.url) == 200
        assert status(node, Origin="app://editor") == 200
    assert "needs an API key" in refusal("serve", "--model", TINY, "--port=0", "--cors-origin=*")
