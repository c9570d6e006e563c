"""Several models, the extension points and TLS on a real cluster: `make test-cluster`."""

import shutil
import ssl

import httpx
import pytest
import yaml

from tests.support.cluster import (
    IMAGE,
    KEY,
    NAME,
    PATIENCE,
    client,
    expected,
    generation,
    hold,
    run,
)
from tests.support.models import save_model, tiny_model

pytestmark = pytest.mark.timeout(3 * PATIENCE)


def container(name, script):
    """Return a container that the restricted standard admits, with the volume `shared`."""
    return {
        "name": name,
        "image": f"{IMAGE}:cpu",
        "command": ["sh", "-c", script],
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }


def test_a_pod_serves_several_models_beside_other_containers(release, tiny, tiny_folder, tmp_path):
    folder, values = release.add_model(tiny_folder)
    other = tiny_model(seed=1)
    for path in shutil.copytree(save_model(other, tmp_path), folder.parent / "other").iterdir():
        path.chmod(0o644)
    (folder.parent / "other").chmod(0o755)
    serve = "trap exit TERM; python3 -m http.server --directory /shared 8000 & wait"
    values |= {
        "model": {"source": "volume", "preset": ""},
        "models": [
            {"name": "one", "path": "/models/model", "context-length": 64},
            {"name": "other", "path": "/models/other", "chat-template": "/shared/chat.jinja"},
        ],
        "extraVolumes": [{"name": "shared", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        "initContainers": [container("write", "echo '{{ messages }}' >/shared/chat.jinja")],
        "sidecars": [container("files", serve)],
    }
    release.deploy(values)
    hold(address := release.address())
    with client(address) as http:
        for name, model in ("one", tiny), ("other", other):
            reply = http.post("/generate", json=generation() | {"model": name}).raise_for_status()
            assert reply.json()["output_ids"] == expected(model)
        assert http.get("/v1/models").json()["data"][0]["max_model_len"] == 64
    hold(pod := release.pods()[0]["status"]["podIP"], 8000)
    assert httpx.get(f"http://{pod}:8000/chat.jinja", trust_env=False).text == "{{ messages }}\n"


def test_a_pod_serves_https_under_a_root_path(release, tiny, tiny_folder, tmp_path):
    host, certificate, key = f"{NAME}.{release.namespace}.svc", tmp_path / "crt", tmp_path / "key"
    request = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=test"]
    run(*request, "-addext", f"subjectAltName=DNS:{host}", "-out", certificate, "-keyout", key)
    files = {"tls.crt": certificate, "tls.key": key, "ca.crt": certificate}
    release.add_secret("tls", {name: path.read_text() for name, path in files.items()})
    values = release.add_model(tiny_folder)[1] | {"rootPath": "/llm"}
    values["tls"] = {"secret": "tls", "verifyClients": True}
    values["model"]["preset"] = ""
    release.deploy(values)  # The rollout ends only if the kubelet's probes succeed.
    hold(address := release.address())

    def call(method, url, name, body=None, has_certificate=False):
        context = ssl.create_default_context(cafile=certificate)
        if has_certificate:
            context.load_cert_chain(certificate, key)
        headers = {"Authorization": f"Bearer {KEY}"} if body else {}
        with httpx.Client(verify=context, headers=headers, trust_env=False, timeout=60) as http:
            return http.request(method, url, json=body, extensions={"sni_hostname": name})

    url = f"https://{address}:80/llm/generate"
    assert call("POST", url, host, generation()).status_code == 403
    reply = call("POST", url, host, generation(), has_certificate=True)
    assert reply.json()["output_ids"] == expected(tiny)

    # Scrape the pod as the ServiceMonitor tells Prometheus to.
    monitored = release.helm("template", values=values | {"serviceMonitor": {"enabled": True}})
    (monitor,) = [r for r in yaml.safe_load_all(monitored) if r["kind"] == "ServiceMonitor"]
    (target,) = monitor["spec"]["endpoints"]
    assert target["tlsConfig"]["ca"] == {"secret": {"name": "tls", "key": "ca.crt"}}
    url = f"{target['scheme']}://{release.pods()[0]['status']['podIP']}:30000{target['path']}"
    assert "launch_server_" in call("GET", url, target["tlsConfig"]["serverName"]).text
