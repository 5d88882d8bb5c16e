"""The chart, the alerts and the dashboard, and a way to put their queries to a real Prometheus."""

import json
import re
import subprocess
import urllib.parse
from collections.abc import Mapping
from typing import Any

import yaml

from .harness import ROOT, request

CHART = ROOT / "k8s/chart"
ALERTS = CHART / "files/alerts.yaml"


def query(url: str, expression: str) -> list[float]:
    body = urllib.parse.urlencode({"query": expression}).encode()
    status, reply = request(f"{url}/api/v1/query", body)
    assert status == 200, f"{expression}: {reply}"
    return [float(series["value"][1]) for series in json.loads(reply)["data"]["result"]]


def selectors(expression: str) -> list[str]:
    found = re.findall(r"trackyard_\w+(?:\{.*?\})?", expression)
    assert found, expression
    return found


def alert_rules() -> list[Any]:
    return [
        rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]
    ]


def dashboard_queries(job: str) -> list[str]:
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    found = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    return [e.replace("$job", job).replace("$__rate_interval", "1m") for e in found]


def render(values: Mapping[str, object], *flags: object) -> list[Any]:
    """Returns the chart's objects, or raises `ValueError` with Helm's complaint."""
    command = ["helm", "template", "trackyard", str(CHART), *map(str, flags), "--values=-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr)
    return [document for document in yaml.safe_load_all(done.stdout) if document]
