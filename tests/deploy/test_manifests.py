import kubernetes_validate
import pytest

from tests.support.manifests import (
    NEWEST,
    OLDEST,
    built_in,
    container_of,
    find,
    pod_of,
    resources,
    settings_of,
    template_of,
)

DEPLOYMENT, JOB = find("Deployment"), find("Job", "launch-server-download")
GROUP = find("LeaderWorkerSet", "launch-server-nodes-group")
SERVER = container_of(DEPLOYMENT)


def mounted_at(workload, path):
    (mount,) = [m for m in container_of(workload)["volumeMounts"] if m["mountPath"] == path]
    (volume,) = [v for v in pod_of(workload)["volumes"] if v["name"] == mount["name"]]
    return find("PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"])


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
@pytest.mark.parametrize("resource", [*filter(built_in, resources())], ids=lambda r: r["kind"])
def test_resource_fits_the_published_schema(resource, version):
    assert kubernetes_validate.validate(resource, version, strict=True) == version


def test_the_schemas_catch_a_misspelt_field():
    deployment = find("Deployment")
    container_of(deployment)["startupProbe"]["periodSecond"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(deployment, NEWEST, strict=True)


@pytest.mark.parametrize(
    "workload", [DEPLOYMENT, JOB, GROUP], ids=lambda workload: workload["kind"]
)
def test_pod_meets_the_restricted_security_standard(workload):
    pod = pod_of(workload)
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert container_of(workload)["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    assert {key for v in pod["volumes"] for key in v} <= {
        "name",
        "emptyDir",
        "persistentVolumeClaim",
    }


def test_the_service_and_the_budget_select_the_pod_where_it_listens():
    settings, service = settings_of(DEPLOYMENT), find("Service")["spec"]
    labels = DEPLOYMENT["spec"]["template"]["metadata"]["labels"]
    assert service["selector"] == labels
    assert find("PodDisruptionBudget")["spec"]["selector"] == {"matchLabels": labels}
    assert SERVER["ports"] == [
        {"name": service["ports"][0]["targetPort"], "containerPort": settings.port}
    ]
    assert settings.host == "0.0.0.0"
    assert SERVER["resources"]["limits"]["nvidia.com/gpu"] == settings.tp_size


def test_readiness_is_probed_every_second():
    for probe in SERVER["startupProbe"], SERVER["readinessProbe"]:
        assert (probe["httpGet"]["path"], probe["periodSeconds"]) == ("/readyz", 1)
    assert SERVER["livenessProbe"]["httpGet"]["path"] == "/livez"


def test_kubernetes_waits_longer_than_the_server_does():
    settings, startup = settings_of(DEPLOYMENT), SERVER["startupProbe"]
    patience = startup["periodSeconds"] * startup["failureThreshold"]
    assert settings.startup_timeout < patience < DEPLOYMENT["spec"]["progressDeadlineSeconds"]
    drain = settings.shutdown_delay + settings.shutdown_timeout
    assert 0 < settings.shutdown_delay < drain < pod_of(DEPLOYMENT)["terminationGracePeriodSeconds"]


def test_the_job_downloads_what_the_deployment_loads():
    job, server = settings_of(JOB), settings_of(DEPLOYMENT)
    assert job.download_only
    assert (job.model_path, job.revision) == (server.model_path, server.revision)
    assert mounted_at(JOB, job.download_dir) == mounted_at(DEPLOYMENT, server.download_dir)


def test_compiled_kernels_outlive_the_pod():
    claim = mounted_at(DEPLOYMENT, settings_of(DEPLOYMENT).cache_dir)
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]


def test_scaling_refers_to_what_exists():
    scaled, autoscaler = find("ScaledObject")["spec"], find("HorizontalPodAutoscaler")["spec"]
    for spec in scaled, autoscaler:
        assert find("Deployment", spec["scaleTargetRef"]["name"]) == DEPLOYMENT
    route = find("InterceptorRoute", scaled["triggers"][0]["metadata"]["interceptorRoute"])["spec"]
    service = find("Service", route["target"]["service"])["spec"]
    assert route["target"]["port"] == service["ports"][0]["port"]
    for host in route["rules"][0]["hosts"]:
        name, namespace, *_ = host.split(".")
        proxy = find("Service", name)
        assert (proxy["spec"]["type"], proxy["metadata"]["namespace"]) == (
            "ExternalName",
            namespace,
        )


def test_a_pod_starts_from_a_bucket_with_no_volume():
    deployment = find("Deployment", name := "launch-server-bucket")
    pod, settings = pod_of(deployment), settings_of(deployment)
    assert "volumes" not in pod
    assert (settings.model_path[:5], settings.object_cache_gb) == ("s3://", 0)
    assert find("ServiceAccount", pod["serviceAccountName"])["metadata"]["annotations"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert find("Service", name)["spec"]["selector"] == labels
    for key in ("ports", "startupProbe", "readinessProbe", "livenessProbe"):
        assert container_of(deployment)[key] == SERVER[key]


def test_a_groups_pod_fits_the_published_schema():
    template = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": GROUP["metadata"]}
    template["template"] = template_of(GROUP)
    assert kubernetes_validate.validate(template, NEWEST, strict=True) == NEWEST


def test_the_name_of_a_groups_headless_service_is_free():
    names = {r["metadata"]["name"] for r in resources() if r["kind"] == "Service"}
    assert GROUP["metadata"]["name"] not in names


def test_only_a_groups_own_pods_reach_more_than_its_http_port():
    policy = find("NetworkPolicy", "launch-server-nodes")["spec"]
    pods = {"matchLabels": template_of(GROUP)["metadata"]["labels"]}
    (http,) = container_of(GROUP)["ports"]
    assert (policy["podSelector"], policy["policyTypes"]) == (pods, ["Ingress"])
    assert policy["ingress"] == [
        {"ports": [{"protocol": "TCP", "port": http["containerPort"]}]},
        {"from": [{"podSelector": pods}]},
    ]


def test_the_released_selectors_stand():
    """Kubernetes refuses to change the selector of an existing Deployment."""
    for name in "launch-server", "launch-server-bucket":
        selector = find("Deployment", name)["spec"]["selector"]
        assert selector == {"matchLabels": {"app.kubernetes.io/name": name}}
