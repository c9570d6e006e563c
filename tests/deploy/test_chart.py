import json
import subprocess
from dataclasses import asdict

import kubernetes_validate
import pytest
import yaml

from charts.render import CHART, FILES, HELM, MANIFESTS, render
from launcher.settings.parse import parse
from launcher.version import __version__
from tests.support.helm import NEEDS_HELM, example, helm_template, rendered
from tests.support.manifests import (
    NEWEST,
    arguments,
    built_in,
    container_of,
    pod_of,
    settings_of,
    template_of,
    variables,
)

pytestmark = NEEDS_HELM
EXAMPLES = sorted(path.stem for path in (CHART / "examples").glob("*.yaml"))


def test_the_plain_manifests_are_current():
    files = {str(p.relative_to(MANIFESTS)): p.read_text() for p in MANIFESTS.rglob("*.yaml")}
    assert files == {name: render(*source) for name, source in FILES.items()}, "make manifests"


def test_the_chart_has_the_servers_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["version"] == __version__


def test_the_schema_lists_the_images_presets():
    schema = json.loads((CHART / "values.schema.json").read_text())
    presets = sorted(path.stem for path in MANIFESTS.parent.glob("*.yaml"))
    assert schema["properties"]["model"]["properties"]["preset"]["enum"] == ["", *presets]


def test_helm_lint_finds_nothing():
    result = subprocess.run([HELM, "lint", "--strict", CHART], capture_output=True, check=False)
    assert result.returncode == 0, result.stdout.decode()


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "several-nodes"])
def test_the_server_takes_an_examples_flags(name):
    settings = settings_of(rendered(example(name))["Deployment"])
    devices = {"cpu": "cpu", "kernels": "auto", "several-models": "auto"}
    assert settings.device == devices.get(name, "cuda")


def test_kubernetes_own_settings_reach_the_pod():
    passed = {
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "priorityClassName": "serving",
        "runtimeClassName": "nvidia",
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
        "topologySpreadConstraints": [
            {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}
        ],
    }
    resources = rendered(
        passed
        | {
            "image": {"pullSecrets": ["registry"], "pullPolicy": "Always"},
            "model": {"source": "volume"},
            "envFrom": [{"secretRef": {"name": "keys"}}],
            "podLabels": {"team": "search"},
            "podSecurityContext": {"runAsUser": None},
            "serviceAccount": {"create": True},
            "service": {"type": "LoadBalancer", "annotations": {"internal": "true"}},
            "volume": {"storageClass": "fast"},
            "replicas": 0,
        }
    )
    for resource in filter(built_in, resources.values()):
        kubernetes_validate.validate(resource, NEWEST, strict=True)
    assert passed.items() <= pod_of(resources["Deployment"]).items()
    assert resources["Deployment"]["spec"]["replicas"] == 0
    for workload in resources["Deployment"], resources["Job"]:
        assert "runAsUser" not in pod_of(workload)["securityContext"]
        assert pod_of(workload)["imagePullSecrets"] == [{"name": "registry"}]
        assert pod_of(workload)["serviceAccountName"] == "qwen-launch-server"
        assert container_of(workload)["envFrom"] == [{"secretRef": {"name": "keys"}}]
        assert template_of(workload)["metadata"]["labels"]["team"] == "search"


def test_kubernetes_timeouts_follow_the_servers():
    deployment = rendered({"startupTimeout": 2_000_000, "shutdownTimeout": 600})["Deployment"]
    settings, container = settings_of(deployment), container_of(deployment)
    assert (settings.startup_timeout, settings.shutdown_timeout) == (2_000_000, 600)
    patience = container["startupProbe"]["failureThreshold"]
    assert 2_000_000 < patience < deployment["spec"]["progressDeadlineSeconds"]
    assert settings.shutdown_delay + 600 < pod_of(deployment)["terminationGracePeriodSeconds"]


def test_keys_come_from_the_secret_and_reach_only_who_needs_them():
    def keys(workload):
        entries = [entry for entry in container_of(workload)["env"] if "valueFrom" in entry]
        return {entry["name"]: entry["valueFrom"]["secretKeyRef"]["key"] for entry in entries}

    secret = {"apiKey": "", "adminApiKey": "admin"}
    admin, hub = {"LAUNCH_SERVER_ADMIN_API_KEY": "admin"}, {"HF_TOKEN": "hf-token"}
    assert keys(rendered({"secret": secret})["Deployment"]) == admin | hub
    resources = rendered({"secret": secret, "model": {"source": "volume"}})
    assert (keys(resources["Deployment"]), keys(resources["Job"])) == (admin, hub)


def test_an_upgrade_downloads_the_new_revision_before_its_rollout():
    values = {"model": {"source": "volume", "path": "a/b", "revision": "1234567"}}
    assert "annotations" not in rendered(values)["Job"]["metadata"]
    resources = rendered(values, "--is-upgrade")
    assert resources["Job"]["metadata"]["annotations"]["helm.sh/hook"] == "pre-upgrade"
    for settings in settings_of(resources["Job"]), settings_of(resources["Deployment"]):
        assert (settings.model_path, settings.revision) == ("a/b", "1234567")


def test_a_folder_on_an_existing_claim_needs_no_job():
    model = {"source": "volume", "path": "/models/mine"}
    resources = rendered({"model": model, "volume": {"existingClaim": "ours", "download": False}})
    assert not {"Job", "PersistentVolumeClaim"} & resources.keys()
    claim = pod_of(resources["Deployment"])["volumes"][0]["persistentVolumeClaim"]
    assert claim == {"claimName": "ours", "readOnly": True}


def test_a_group_has_a_rank_for_each_gpu_and_only_its_leader_gets_requests():
    resources = rendered(example("gateway") | {"nodes": 2, "gpus": 8})
    group = resources["LeaderWorkerSet"]
    container, labels = container_of(group), template_of(group)["metadata"]["labels"]
    line = [a.replace("$(NODE_RANK)", "1") for a in arguments(container)]
    line = [a.replace("$(LWS_LEADER_ADDRESS)", "qwen-0.qwen.default") for a in line]
    settings = parse(line, variables(container))
    assert (settings.tp_size, settings.nnodes, settings.node_rank) == (16, 2, 1)
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 8
    assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]

    leader = labels | {"leaderworkerset.sigs.k8s.io/worker-index": "0"}
    pool = resources["InferencePool"]["spec"]
    for selector in resources["Service"]["spec"]["selector"], pool["selector"]["matchLabels"]:
        assert selector.items() <= leader.items()
        assert not selector.items() <= labels.items()
    assert pool["targetPorts"] == [{"number": settings.port}]
    assert labels["inference.networking.k8s.io/engine-type"] == "sglang"
    assert labels["llm-d.ai/engine-type"] == "sglang"
    assert resources["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"] == {
        "apiVersion": group["apiVersion"],
        "kind": group["kind"],
        "name": group["metadata"]["name"],
    }


@pytest.mark.parametrize(
    "source",
    [
        {"model": {"source": "hub"}},
        {"model": {"source": "bucket", "path": "s3://a/b"}},
        {"model": {"source": "volume"}},
        {"model": {"source": "volume", "path": "/models/a"}, "volume": {"download": False}},
        {"model": {"source": "image", "image": {"reference": "a:1"}}},
    ],
    ids=["hub", "bucket", "downloading-volume", "filled-volume", "image"],
)
def test_the_kernels_job_has_the_pods_settings_and_no_gpu(source):
    values = {"cache": example("kernels")["cache"], "gpus": 2, "args": ["--quantization", "fp8"]}
    resources = rendered(values | source)
    job, deployment = resources["Job"], resources["Deployment"]
    kubernetes_validate.validate(job, NEWEST, strict=True)
    compiled, served = asdict(settings_of(job)), asdict(settings_of(deployment))
    assert (compiled["warm_cache"], list(compiled["cuda_arch"])) == (True, [80, 89, 90])
    different = {name for name in compiled if compiled[name] != served[name]}
    assert different - {"download_dir"} == {
        "warm_cache",
        "cuda_arch",
        "api_key",
        "host",
        "log_format",
        "shutdown_delay",
    }
    assert "nvidia.com/gpu" not in container_of(job)["resources"]["limits"]
    claims = [volume for volume in pod_of(deployment)["volumes"] if "emptyDir" not in volume]
    assert [volume for volume in pod_of(job)["volumes"] if "emptyDir" not in volume] == claims
    is_offline = "HF_HUB_OFFLINE" in variables(container_of(job))
    assert is_offline == (compiled["download_dir"] == "/models") == ("volume" in source)


def test_an_upgrade_compiles_for_a_whole_group_before_its_rollout():
    job = rendered(example("kernels") | {"nodes": 2, "gpus": 8}, "--is-upgrade")["Job"]
    assert job["metadata"]["annotations"]["helm.sh/hook"] == "pre-upgrade"
    assert (settings_of(job).tp_size, settings_of(job).nnodes) == (16, 1)


def test_a_group_gets_rdma_devices_and_may_lock_memory():
    group = rendered(example("several-nodes") | example("rdma"))["LeaderWorkerSet"]
    container = container_of(group)
    assert example("rdma")["rdma"]["devices"].items() < container["resources"]["limits"].items()
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert pod_of(group)["securityContext"]["runAsUser"] == 0


def test_the_monitor_finds_the_service():
    resources = rendered(example("gateway"))
    monitor, service = resources["ServiceMonitor"]["spec"], resources["Service"]
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]


def test_text_stays_text():
    text = 'a: b # "c" {{ .d }}\n- e'
    values = {"args": ["--served-model-name", text], "env": [{"name": "NOTE", "value": text}]}
    resources = rendered(values | {"model": {"source": "volume"}})
    for container in container_of(resources["Deployment"]), container_of(resources["Job"]):
        assert (container["args"][-1], variables(container)["NOTE"]) == (text, text)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"replicaCount": 2}, "replicaCount"),
        ({"model": {"source": "s3"}}, "source"),
        ({"model": {"preset": ""}}, "Set model.path or model.preset"),
        ({"model": {"source": "bucket"}}, "must begin with s3://"),
        ({"model": {"path": "gs://a/b"}}, "set model.source to bucket"),
        ({"model": {"source": "volume", "path": "/models/a"}}, "volume.download to false"),
        ({"replicas": 2, "autoscaling": {"mode": "to-zero"}}, "Leave replicas unset"),
        ({"inferencePool": {"enabled": True}}, "endpointPicker.name"),
        ({"model": {"preset": "qwen3-9b"}}, "preset"),
        ({"model": {"preset": "qwen3-32b-tp2"}}, "needs two GPUs"),
        ({"resources": {"limits": {"nvidia.com/gpu": 4}}}, "set gpus"),
        ({"cache": {"compileFor": [90]}}, "set cache.type to volume"),
        ({"cache": {"type": "volume", "compileFor": [90]}, "gpus": 0}, "gpus above 0"),
        ({"cache": {"type": "volume", "compileFor": [85]}}, "compileFor"),
        ({"rdma": {"ipcLock": True}}, "gives an added capability only to root"),
        ({"rdma": {"ipcLock": True}, "podSecurityContext": {"runAsUser": 0}}, "only to root"),
        ({"shutdownTimeout": None}, "shutdownTimeout"),
        ({"autoscaling": {"mode": "queue-length", "maxReplicas": 1}}, "is below"),
        ({"podLabels": {"app.kubernetes.io/name": "a"}}, "selects the release's pods"),
        ({"image": {"tag": "cpu-slim"}}, "The cpu-slim image has no torch"),
        ({"image": {"tag": "0.3-cpu-slim"}, "gpus": 0, "nodes": 2}, "cpu-slim image has no torch"),
        ({"args": ["--api_key=secret"]}, "Leave --api-key out of args: set secret.apiKey"),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    result = helm_template(json.dumps(values))
    assert result.returncode != 0
    assert message in result.stderr


def to_zero(*hosts):
    return {"autoscaling": {"mode": "to-zero", "toZero": {"hosts": hosts}}}


def test_every_routed_name_includes_the_namespace():
    proxy = "qwen-launch-server-proxy.red"
    route = rendered(to_zero("llm.red.example.com", proxy), "--namespace", "red")[
        "InterceptorRoute"
    ]
    assert route["metadata"]["namespace"] == "red"
    hosts = [proxy, f"{proxy}.svc", f"{proxy}.svc.cluster.local", "llm.red.example.com"]
    assert route["spec"]["rules"] == [{"hosts": hosts}]


@pytest.mark.parametrize("host", ["qwen-launch-server-proxy", "*", "red", "llm.infrared.svc"])
def test_a_name_that_another_namespace_could_claim_is_refused(host):
    result = helm_template(json.dumps(to_zero(host)), "--namespace", "red")
    assert result.returncode != 0
    assert "one routing table" in result.stderr
