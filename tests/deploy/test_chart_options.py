"""The chart's caches, image volumes, TLS, monitoring and extension points."""

import json

import kubernetes_validate
import pytest
import yaml

from charts.render import CHART
from tests.support.helm import NEEDS_HELM, all_rendered, example, helm_template, rendered
from tests.support.manifests import NEWEST, built_in, container_of, pod_of, settings_of, template_of

pytestmark = NEEDS_HELM
IMAGE = example("image-volume")["model"]
BUCKET = {"source": "bucket", "path": "s3://a/b"}
HELPER = {"name": "helper", "image": "busybox"}


def valid(values, *options):
    resources = rendered(values, *options)
    for resource in filter(built_in, resources.values()):
        kubernetes_validate.validate(resource, NEWEST, strict=True)
    return resources


def volume_of(workload, path):
    mounts = pod_of(workload)["containers"][0]["volumeMounts"]
    (name,) = [m["name"] for m in mounts if f"{path}/".startswith(f"{m['mountPath']}/")]
    (volume,) = [volume for volume in pod_of(workload)["volumes"] if volume["name"] == name]
    return volume


def test_the_weights_kernels_and_prefixes_share_the_nodes_folder():
    resources = valid(example("scale-to-zero"), "--namespace", "red")
    deployment, claim = resources["Deployment"], resources["PersistentVolumeClaim"]
    settings, volume = settings_of(deployment), resources["PersistentVolume"]
    name = claim["metadata"]["name"]
    for path in settings.download_dir, settings.cache_dir, settings.prefix_cache_dir:
        assert volume_of(deployment, path)["persistentVolumeClaim"] == {"claimName": name}
    assert claim["spec"]["volumeName"] == volume["metadata"]["name"]
    assert volume["spec"]["claimRef"] == {"namespace": "red", "name": name}
    assert volume["spec"]["local"] == {"path": "/var/lib/launch-server"}
    moved = rendered({"nodeCache": {"path": "/mnt/other"}})
    assert moved["PersistentVolumeClaim"]["metadata"]["name"] != name  # its path cannot change


def test_a_bucket_is_cached_in_an_existing_claim():
    cache = {"existingClaim": "ours", "bucketLimitGb": 50}
    prefixes = {"type": "bucket", "url": "gs://a/prefixes", "limitGb": 0.5}
    resources = rendered({"model": BUCKET, "nodeCache": cache, "prefixCache": prefixes})
    assert not {"PersistentVolume", "PersistentVolumeClaim"} & resources.keys()
    settings = settings_of(resources["Deployment"])
    volume = volume_of(resources["Deployment"], settings.download_dir)
    assert (volume["persistentVolumeClaim"]["claimName"], settings.object_cache_gb) == ("ours", 50)
    assert (settings.prefix_cache_dir, settings.prefix_cache_gb) == ("gs://a/prefixes", 0.5)


def test_a_model_comes_from_an_image_and_its_prefixes_from_a_claim():
    resources = valid({"model": IMAGE, "prefixCache": {"type": "volume"}})
    deployment, settings = resources["Deployment"], settings_of(resources["Deployment"])
    assert volume_of(deployment, settings.model_path)["image"] == IMAGE["image"]
    claim = volume_of(deployment, settings.prefix_cache_dir)["persistentVolumeClaim"]
    assert claim["claimName"] == resources["PersistentVolumeClaim"]["metadata"]["name"]
    old = helm_template(json.dumps({"model": IMAGE}), "--kube-version", "1.30.0")
    assert "has no image volumes" in old.stderr


def test_the_probes_and_the_monitor_follow_tls():
    tls = {"secret": "ours", "verifyClients": True}
    resources = valid(example("monitored") | {"tls": tls, "rootPath": "/llm"})
    deployment, settings = resources["Deployment"], settings_of(resources["Deployment"])
    for path in settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs:
        assert volume_of(deployment, path)["secret"] == {"secretName": "ours"}
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        assert container_of(deployment)[probe]["httpGet"]["scheme"] == "HTTPS"
    assert template_of(deployment)["metadata"]["annotations"]["prometheus.io/scheme"] == "https"
    assert resources["ServiceMonitor"]["spec"]["endpoints"][0]["scheme"] == "https"
    assert settings.root_path == "/llm"
    assert settings.otlp_traces_endpoint == example("monitored")["otlpTracesEndpoint"]


def test_the_dashboard_and_the_rules_ship_unchanged():
    resources = rendered(example("monitored"))
    dashboard, rules = resources["ConfigMap"], resources["PrometheusRule"]["spec"]
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert [*dashboard["data"].values()] == [(CHART / "files/dashboard.json").read_text()]
    assert rules == yaml.safe_load((CHART / "files/alerts.yaml").read_text())


def test_the_extension_points_reach_the_pod():
    shared = {"schedulerName": "ours", "dnsPolicy": "Default", "hostAliases": [{"ip": "10.0.0.1"}]}
    shared["dnsConfig"] = {"searches": ["example.com"]}
    only_server = {"initContainers": [HELPER | {"name": "first"}]}
    only_server["resourceClaims"] = [{"name": "nic", "resourceClaimName": "nic"}]
    volume = {"name": "files", "configMap": {"name": "files"}}
    files = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "files"}}
    files["data"] = {"chat.jinja": "{{ messages }}"}
    hooks = {"preStop": {"sleep": {"seconds": 1}}}
    values = {
        "model": {"source": "volume"},
        "extraVolumes": [volume],
        "extraVolumeMounts": [{"name": "files", "mountPath": "/files"}],
        "sidecars": [HELPER],
        "lifecycle": hooks,
        "workloadAnnotations": {"reload": "true"},
        "extraObjects": [files],
    }
    resources = valid(values | shared | only_server)
    deployment = resources["Deployment"]
    for workload in deployment, resources["Job"]:
        assert shared.items() <= pod_of(workload).items()
        assert volume_of(workload, "/files") == volume
    server, sidecar = pod_of(deployment)["containers"]
    assert only_server.items() <= pod_of(deployment).items()
    assert (server["lifecycle"], sidecar, resources["ConfigMap"]) == (hooks, HELPER, files)
    assert deployment["metadata"]["annotations"] == {"reload": "true"}


def test_an_upgrade_may_reuse_values_that_lack_the_newer_keys():
    (record,) = CHART.parents[1].glob("tests/released/fe03ce6/chart-values.yaml")
    released = yaml.safe_load(record.read_text())["values"]
    newer = yaml.safe_load((CHART / "values.yaml").read_text()).keys() - released.keys()
    assert all_rendered(dict.fromkeys(newer) | {"model": {"image": None}}) == all_rendered({})


def mounted(name, path):
    return {"extraVolumeMounts": [{"name": name, "mountPath": path}]}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": {"source": "image"}}, "model.image.reference"),
        ({"model": {"image": IMAGE["image"]}}, "model.source: image"),
        ({"model": IMAGE | {"path": "a/b"}}, "must be /models or a folder in it"),
        ({"model": IMAGE | {"revision": "v1"}}, "An image has no revisions"),
        ({"model": IMAGE, "nodeCache": {"path": "/a"}}, "Nothing would use nodeCache"),
        ({"nodeCache": {"path": "/a", "existingClaim": "b"}}, "only one of"),
        ({"nodeCache": {"path": "/a/../b"}}, "path"),
        ({"prefixCache": {"type": "node"}}, "needs nodeCache.path"),
        ({"prefixCache": {"type": "bucket"}}, "prefixCache.url"),
        ({"prefixCache": {"existingClaim": "a"}}, "prefixCache.type: volume"),
        ({"prefixCache": {"type": "volume"}, "args": ["--no-enable-prefix-caching"]}, "together"),
        ({"tls": {"verifyClients": True}}, "need tls.secret"),
        ({"tls": {"secret": "a"}, "autoscaling": {"mode": "to-zero"}}, "plain HTTP"),
        ({"rootPath": "llm"}, "rootPath"),
        ({"otlpTracesEndpoint": "collector:4317"}, "otlpTracesEndpoint"),
        ({"extraVolumes": [{"name": "tmp"}]}, "Two volumes are named"),
        (mounted("files", "/files"), "which the pod does not have"),
        (mounted("tmp", "/files"), "only extraVolumes"),
        (mounted("a", "/cache/") | {"extraVolumes": [{"name": "a"}]}, "two volumes at /cache"),
        ({"sidecars": [HELPER], "initContainers": [HELPER]}, "Two containers are named"),
        ({"sidecars": [HELPER | {"ports": [{"containerPort": 30000}]}]}, "port 30000"),
        ({"resources": {"claims": [{"name": "nic"}]}}, "Add it to resourceClaims"),
        ({"podSecurityContext": {"runAsUser": 0}}, "runAsNonRoot: false"),
    ],
)
def test_options_that_cannot_work_are_refused(values, message):
    assert message in helm_template(json.dumps(values)).stderr
