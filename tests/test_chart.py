"""What Helm makes of the chart. tests/deploy installs it."""

import re
import shutil
import subprocess

import pytest

from .harness import ROOT, run
from .shipped import CHART, render

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="it needs helm")

EVERYTHING = {
    "model": {
        "name": "/models/a $(b): #c",
        "revision": "1e3",
        "servedName": "yes",
        "tracks": 2,
        "volume": {"nfs": {}},
    },
    "apiKey": {"secret": "key"},
    "apiKeys": {"secret": "keys"},
    "router": {"httpsSecret": "https", "corsOrigins": ["https://a", "https://b"]},
    "adminKey": {"secret": "admin"},
    "hubToken": {"secret": "hub"},
    "etcd": {
        "urls": ["https://a", "https://b"],
        "caSecret": "a",
        "clientSecret": "b",
        "userSecret": "c",
    },
    "tls": {"certManager": {"enabled": True}},
    "monitoring": {"enabled": True, "dashboard": True, "prometheusUrl": "http://prometheus"},
    "allowMixedNumerics": True,
    "private": {"enabled": True, "policy": {"nfs": {}}, "retireSeconds": 2_000_000},
    "expertPools": [
        {"name": "gpu", "device": "cuda", "surge": False, "replicas": 0},
        {"name": "spot", "preemptible": True, "zone": "z", "autoscaling": {"enabled": True}},
    ],
}


def deployments(objects):
    found = [o for o in objects if o["kind"] == "Deployment"]
    return {o["metadata"]["name"].removeprefix("trackyard-"): o["spec"] for o in found}


def container(deployment):
    return deployment["template"]["spec"]["containers"][0]


def variables(deployment):
    return {e["name"]: e.get("value", e.get("valueFrom")) for e in container(deployment)["env"]}


def test_the_manifests_are_what_the_chart_renders():
    done = subprocess.run(
        [ROOT / "scripts/render-manifests"], capture_output=True, text=True, check=True
    )
    # Releases of Helm differ in the blank lines between objects.
    rendered, stored = (
        re.sub("\n+", "\n", t) for t in [done.stdout, (ROOT / "k8s/manifests.yaml").read_text()]
    )
    assert rendered == stored, "run scripts/render-manifests > k8s/manifests.yaml"
    assert "kind: Secret" not in stored


@pytest.mark.parametrize(
    "file", ["chart/values.yaml", *(f"values-{it}.yaml" for it in ["cpu", "gpu", "private"])]
)
def test_the_values_files_pass_the_linter(file):
    subprocess.run(["helm", "lint", "--strict", CHART, "--values", ROOT / "k8s" / file], check=True)


def test_images_are_tagged_as_the_release():
    version = run("--version").stdout.split()[1]
    found = deployments(render({}, "--values", ROOT / "k8s/values-gpu.yaml"))
    assert container(found["track"])["image"] == f"trackyard:{version}-cuda"
    assert container(found["expert-cpu"])["image"] == f"trackyard:{version}"
    assert f"trackyard:{version}" in (ROOT / "compose.yaml").read_text()


def test_every_variable_is_a_flag_of_its_role():
    for deployment in deployments(render(EVERYTHING)).values():
        flags = re.findall(r"\[env: (\w+)", run(*container(deployment)["args"], "--help").stdout)
        assert variables(deployment).keys() - set(flags) == {"HF_TOKEN"}


def test_tracks_get_the_draft_model():
    found = deployments(render({"tracks": {"draftModel": "a/b", "draftWeights": "q4"}}))["track"]
    assert [variables(found)[f"TRACKYARD_DRAFT_{it}"] for it in ["MODEL", "WEIGHTS"]] == [
        "a/b",
        "q4",
    ]
    other = variables(deployments(render({"tracks": {"draftLayer": True}}))["track"])
    assert other["TRACKYARD_DRAFT_LAYER"] == "true" and "TRACKYARD_DRAFT_MODEL" not in other


@pytest.mark.parametrize(("value", "expected"), [("", None), (0, "0"), ("8GiB", "8GiB")])
def test_tracks_get_the_size_of_the_expert_cache(value, expected):
    found = deployments(render({"tracks": {"expertCache": value}}))["track"]
    assert variables(found).get("TRACKYARD_EXPERT_CACHE") == expected


def test_nccls_ports_are_open_only_between_tracks_that_use_it():
    def policies(objects):
        return [o["spec"] for o in objects if o["kind"] == "NetworkPolicy"]

    values = {"networkPolicy": {"enabled": True}}
    objects = render(values | {"tracks": {"sync": "nccl", "device": "cuda"}})
    [added] = (it for it in policies(objects) if it not in policies(render(values)))
    tracks = deployments(objects)["track"]
    assert variables(tracks)["TRACKYARD_SYNC"] == "nccl"
    [rule] = added["ingress"]
    assert (
        [added["podSelector"]] == [it["podSelector"] for it in rule["from"]] == [tracks["selector"]]
    )


def test_only_tracks_mount_the_volume_for_prefixes_and_may_write_to_it():
    tracks = {"prefixVolume": {"nfs": {}}, "prefixVolumeSize": "9GiB", "sharePrefixes": "never"}
    found = deployments(render({"tracks": tracks, "model": {"kvFormat": "q8"}}))
    names = ["PREFIX_DIR", "PREFIX_DIR_SIZE", "SHARE_PREFIXES", "KV_FORMAT"]
    values = [variables(found["track"])[f"TRACKYARD_{name}"] for name in names]
    assert values == ["/prefixes", "9GiB", "never", "q8"]
    mount = {"name": "prefixes", "mountPath": "/prefixes"}
    assert [name for name in found if mount in container(found[name])["volumeMounts"]] == ["track"]
    plain = variables(deployments(render({}))["track"])
    assert "TRACKYARD_PREFIX_DIR" not in plain
    assert plain["TRACKYARD_CLUSTER"] != variables(found["track"])["TRACKYARD_CLUSTER"]


def test_only_routers_get_the_teams_keys_and_speak_https():
    objects = render(EVERYTHING)
    found = deployments(objects)
    settings = variables(found["router"])
    assert settings["TRACKYARD_CORS_ORIGIN"] == "https://a,https://b"
    folders = {settings[f"TRACKYARD_{it}"].rpartition("/")[0] for it in ["API_KEYS", "TLS_KEY"]}
    for name, deployment in found.items():
        own, is_router = container(deployment), name == "router"
        mounted = {mount["mountPath"] for mount in own["volumeMounts"]}
        assert mounted & folders == (folders if is_router else set())
        schemes = {own[key]["httpGet"].get("scheme") for key in own if key.endswith("Probe")}
        assert schemes == {"HTTPS" if is_router else None}
    [monitor] = (it["spec"] for it in objects if it["kind"] == "PodMonitor")
    assert [it.get("scheme") for it in monitor["podMetricsEndpoints"]] == [None, "https"]


def test_a_list_of_names_reaches_the_router():
    router = deployments(render({"model": {"servedName": ["m", "claude-*"]}}))["router"]
    assert variables(router)["TRACKYARD_SERVED_MODEL_NAME"] == "m,claude-*"


def test_values_arrive_as_they_were_written():
    objects = render(
        EVERYTHING | {"env": {"A": "1", "B": False}, "router": {"env": {"A": 8388608}}}
    )
    found = deployments(objects)
    assert found.keys() == {"router", "track", "expert-gpu", "expert-spot"}
    router = variables(found["router"])
    names = ["TRACKYARD_MODEL", "TRACKYARD_REVISION", "TRACKYARD_SERVED_MODEL_NAME", "A", "B"]
    assert [router[name] for name in names] == [
        "/models/a $$(b): #c",
        "1e3",
        "yes",
        "8388608",
        "false",
    ]
    assert [found[name].get("replicas") for name in ["track", "expert-gpu", "expert-spot"]] == [
        2,
        0,
        None,
    ]
    assert found["expert-gpu"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert variables(found["expert-spot"])["TRACKYARD_ZONE"] == "z"
    assert "Secret" not in {o["kind"] for o in objects}
    [rules] = [o["spec"]["groups"][0]["rules"] for o in objects if o["kind"] == "PrometheusRule"]
    assert all('job="default/trackyard"' in r["expr"] and '".+"' not in r["expr"] for r in rules)


def test_an_expert_pod_stays_for_its_hand_over_unless_it_is_given_a_limit():
    for values, limit, grace in [({}, None, 86400), ({"drainSeconds": 90}, "90", 95)]:
        pool = deployments(render({"experts": values}))["expert-cpu"]
        assert variables(pool).get("TRACKYARD_DRAIN_LIMIT") == limit
        assert pool["template"]["spec"]["terminationGracePeriodSeconds"] == grace


def test_only_another_model_or_policy_makes_another_cluster():
    def cluster(values):
        found = deployments(render(values | {"tls": {"existingSecret": "tls"}}))
        [name] = {variables(found[role])["TRACKYARD_CLUSTER"] for role in found.keys() - {"etcd"}}
        return name

    assert cluster({}) == cluster({"image": {"tag": "next"}, "model": {"servedName": "m"}})
    assert cluster({}) != cluster({"model": {"weights": "q4"}})
    private = [{"private": {"enabled": True, "policy": {"configMap": {"name": it}}}} for it in "ab"]
    assert len({cluster(values) for values in [{}, *private]}) == 3


def test_private_pods_can_write_nothing():
    found = deployments(render({}, "--values", ROOT / "k8s/values-private.yaml"))
    for role in ["router", "track", "expert-cpu"]:
        settings, inside = variables(found[role]), container(found[role])
        assert settings["TRACKYARD_PRIVATE"] == "true"
        assert settings.get("TRACKYARD_RETIRE_AFTER") == (None if role == "router" else "86400")
        assert inside["securityContext"]["readOnlyRootFilesystem"]
        assert all(mount["readOnly"] for mount in inside["volumeMounts"])


MIXED_POOLS = {"expertPools": [{"name": "a"}, {"name": "b", "device": "cuda"}]}


def test_gpu_and_cpu_pools_share_quantized_experts():
    names = [it["metadata"]["name"] for it in render(MIXED_POOLS) if it["kind"] == "Deployment"]
    assert sum(name.endswith(("expert-a", "expert-b")) for name in names) == 2


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"expert": {"replicas": 3}}, "expert"),
        ({"private": {"enabled": True}}, "private.policy"),
        ({"model": {"weights": "q5"}}, "weights"),
        ({"experts": {"resources": {"limits": {"memory": None}}}}, "limits|memory"),
        ({"expertPools": [{"name": "a"}, {"name": "a"}]}, "two expertPools"),
        (MIXED_POOLS | {"model": {"weights": "bf16"}}, "allowMixedNumerics"),
        ({"experts": {"autoscaling": {"enabled": True}}}, "monitoring.enabled"),
        ({"tls": {"existingSecret": "a", "certManager": {"enabled": True}}}, "not both"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, named):
    with pytest.raises(ValueError, match=named):
        render(values)
