"""A real Prometheus scrapes a real cluster, and promtool runs the alerts."""

import json
import math
import shutil
import subprocess
from types import SimpleNamespace

import openai
import pytest
import yaml

from . import shipped
from .common import TINY_EXPERTS, TINY_LAYERS, TINY_TOP_K, complete
from .harness import (
    FIXTURES,
    TINY,
    Cluster,
    Process,
    free_port,
    request,
    wait_until,
    wait_until_settled,
)
from .shapes import random_moe

JOB = "default/trackyard"
POOLS = ["steady", "spot"]


@pytest.fixture(scope="module")
def scraped():
    """A scraped cluster that has answered a 429 and a 503, and whose track group has synced."""
    with Cluster() as cluster:
        cluster.etcd()
        router = cluster.router(TINY, "--tracks=2", "--replicas=1", "--vllm-metrics")
        router.wait_for_log("waiting for a group")
        with pytest.raises(openai.InternalServerError):
            complete(router, "too early")
        small = ["--threads=1", "--max-running=2", "--max-waiting=0"]
        tracks = [cluster.node("track", *small) for _ in range(2)]
        experts = [cluster.node("expert", "--threads=1", "--memory=200KB") for _ in range(3)]
        wait_until_settled(router, experts, 1)
        with pytest.raises(openai.RateLimitError):
            complete(router, [1], n=3, max_tokens=1000)

        labelled = [(router, {}), *((track, {}) for track in tracks)]
        labelled += [(node, {"pool": POOLS[i > 0]}) for i, node in enumerate(experts)]
        targets = [{"targets": [n.url.removeprefix("http://")], "labels": x} for n, x in labelled]
        config = {
            "global": {"scrape_interval": "250ms"},
            "rule_files": [str(shipped.ALERTS)],
            "scrape_configs": [{"job_name": JOB, "static_configs": targets}],
        }
        (cluster.folder / "prometheus.yaml").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        files = [
            f"--config.file={cluster.folder}/prometheus.yaml",
            f"--storage.tsdb.path={cluster.folder}/data",
        ]
        prometheus = Process("prometheus", *files, f"--web.listen-address={address}")
        cluster.enter_context(prometheus).wait_for_log("ready to receive web requests")

        def query(expression):
            return shipped.query(f"http://{address}", expression)

        wait_until(lambda: query("sum(up)") == [len(targets)], "all nodes were scraped")
        for seed in range(4):
            complete(router, "Where do the tokens go?", max_tokens=40, seed=seed, echo=True)
        wait_until(lambda: query("rate(trackyard_layer_balance[1m])"), "the router had looked")
        yield SimpleNamespace(query=query, router=router, tracks=tracks)


def test_every_query_is_valid_and_names_series_that_exist(scraped):
    dashboard, rules = shipped.dashboard_queries(JOB), shipped.alert_rules()
    assert len(dashboard) > 30 and len(rules) > 10
    for expression in dashboard + [rule["expr"] for rule in rules]:
        assert scraped.query(expression) or expression not in dashboard, expression
        for selector in shipped.selectors(expression):
            assert scraped.query(selector), selector


def test_every_token_is_counted_by_as_many_experts_as_it_chose(scraped):
    def tokens(name):
        return scraped.query(f"sum(trackyard_{name})")[0]

    # With split heads, both members run each token. The last experts would skip those of a prompt,
    # were it not scored.
    def are_equal():
        expected = tokens("track_tokens_total") / 2 * TINY_LAYERS * TINY_TOP_K
        return expected > 0 and tokens("expert_tokens_total") == expected == tokens(
            "layer_tokens_total"
        )

    wait_until(are_equal, "the counts agreed", 10)
    by_shard = scraped.query("sum by (layer, expert) (trackyard_expert_tokens_total)")
    assert len(by_shard) == TINY_LAYERS * TINY_EXPERTS


def test_a_round_trip_is_split_and_the_links_carry_its_bytes(scraped):
    [lead] = [track for track in scraped.tracks if track.metric("dispatch_seconds_count")]
    parts = [
        lead.metric("dispatch_part_seconds_sum", part=p) for p in ["network", "queue", "compute"]
    ]
    assert min(parts) > 0 and sum(parts) <= lead.metric("dispatch_seconds_sum")
    assert lead.metric("dispatch_part_seconds_count", part="queue") == lead.metric(
        "dispatch_seconds_count"
    )
    for way in ["sent", "received"]:
        links = [
            s.value for s in lead.samples(f"link_{way}_bytes_total") if "expert" in s.labels["peer"]
        ]
        assert len(links) == 3 and sum(links) > lead.metric(f"dispatch_{way}_bytes_total")


def test_vllms_names_show_what_a_gateway_needs(scraped):
    def value(name):
        [own], [alias] = (
            scraped.query(f'{p}{name}{{model_name="m"}}') for p in ["trackyard_", "vllm:"]
        )
        return own == alias and own

    options = {"max_tokens": 4000, "stream": True, "extra_body": {"ignore_eos": True}}
    stream = scraped.router.client().completions.create(model="m", prompt=[1], **options)
    wait_until(lambda: value("num_requests_running") == 1, "a running request")
    wait_until(lambda: 0 < value("kv_cache_usage_perc") < 1, "pages in use")
    stream.close()
    wait_until(
        lambda: scraped.query("vllm:num_requests_running + vllm:num_requests_waiting") == [0],
        "idle",
    )
    assert value("request_generation_tokens_sum") == 4 * 40


@pytest.mark.skipif(not shutil.which("helm"), reason="it needs helm")
def test_the_autoscalers_ask_for_enough_to_hold_the_model(scraped):
    def triggers(steady):
        scaled = {"autoscaling": {"enabled": True}}
        objects = shipped.render(
            {
                "monitoring": {"enabled": True, "prometheusUrl": "http://prometheus"},
                "tracks": scaled,
                "expertPools": [{"name": "steady", **steady}, {"name": "spot", **scaled}],
            }
        )
        found = [t for o in objects if o["kind"] == "ScaledObject" for t in o["spec"]["triggers"]]
        return {t["name"]: scraped.query(t["metadata"]["query"]) for t in found}

    wanted, pods = 1.05 * scraped.router.metric("wanted_shard_bytes"), triggers({})
    assert pods["memory"] == [math.ceil((wanted - 200e3) / 200e3)] != [0]
    assert triggers({"preemptible": True})["memory"] == [math.ceil(wanted / 200e3)]
    assert pods["queue"] == [0] and 0 < pods["busy"][0] < 4


def test_each_alert_fires_on_its_cause_and_has_a_runbook(tmp_path):
    """The cases give a healthy cluster, and for each alert what goes wrong after ten minutes."""
    cases, rules = yaml.safe_load((FIXTURES / "alerts.yaml").read_text()), shipped.alert_rules()
    assert cases["faults"].keys() == {rule["alert"] for rule in rules}
    assert all(rule["annotations"]["runbook"] for rule in rules)

    def test(series, firing):
        named = {n if "{" in n else n + "{}": values for n, values in series.items()}
        inputs = [
            {"series": "trackyard_" + name.replace("{", '{job="j",node="n",'), "values": values}
            for name, values in named.items()
        ]
        alerts = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        expression = 'count by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": expression, "eval_time": "50m", "exp_samples": alerts}
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    tests = [test(cases["healthy"] | fault, [name]) for name, fault in cases["faults"].items()]
    plan = {"rule_files": [str(shipped.ALERTS)], "tests": [test(cases["healthy"], []), *tests]}
    (tmp_path / "test.yaml").write_text(json.dumps(plan))
    subprocess.run(["promtool", "check", "rules", "--lint-fatal", shipped.ALERTS], check=True)
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yaml"], check=True)


def test_a_model_of_15000_shards_has_few_series(cluster, tmp_path):
    cluster.etcd()
    router = cluster.router(random_moe(tmp_path / "model", layers=58, experts=256), "--replicas=1")
    track = cluster.node("track", "--draft-tokens=0")
    experts = [cluster.node("expert") for _ in range(2)]
    wait_until_settled(router, experts, 1)
    complete(router, "Many experts", max_tokens=10, echo=True)
    router.wait(lambda: router.samples("hot_expert_load"), "the router had looked")
    counted = sum(expert.metric("expert_tokens_total") for expert in experts)
    assert counted == track.metric("track_tokens_total") * 58 * 8
    for node, most in [(router, 600), (track, 250), (experts[0], 30)]:
        lines = request(f"{node.url}/metrics")[1].splitlines()
        assert sum(not line.startswith("#") for line in lines) < most
