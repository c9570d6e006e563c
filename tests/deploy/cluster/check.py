"""The chart on a real cluster, with the CPU image: `make test-cluster`."""

import json
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import yaml

from charts.render import CHART, MANIFESTS
from tests.support.cluster import (
    KEY,
    NAME,
    PATIENCE,
    TINY,
    client,
    endpoint,
    expected,
    greedy,
    hold,
    run,
)
from tests.support.manifests import built_in, template_of
from tests.support.models import save_model, tiny_model
from tests.support.process import wait_for
from tests.support.threads import repeating

pytestmark = pytest.mark.timeout(3 * PATIENCE)

TOKENS = 32


def complete(http, stream):
    """Send one request, check that every token arrives, and return the served model's name."""
    body = {"prompt": "Once", "max_tokens": TOKENS, "ignore_eos": True, "stream": stream}
    if stream:
        body["stream_options"] = {"include_usage": True}
    response = http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    if stream:
        *_, last, end = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        assert end == "[DONE]"
    reply = json.loads(last if stream else response.text)
    assert reply["usage"]["completion_tokens"] == TOKENS
    return reply["model"]


def complete_with_sdk(sdk, stream):
    create = partial(sdk.completions.create, model="", prompt="Once", max_tokens=TOKENS)
    if stream:
        usage = {"include_usage": True}
        *_, reply = create(stream=True, stream_options=usage, extra_body={"ignore_eos": True})
    else:
        reply = create(extra_body={"ignore_eos": True})
    assert reply.usage.completion_tokens == TOKENS
    return reply.model


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the SDK's /v1/completions
@pytest.mark.parametrize("model", ["smollm2", "tiny"])  # long requests, then many short ones
def test_a_rolling_update_loses_no_request(release, request, model):
    values = release.add_model(request.getfixturevalue(f"{model}_folder"))[1] | {"replicas": 2}
    if model == "tiny":
        values["model"]["preset"] = ""  # the preset's context is too long for this model
    release.deploy(values | {"args": ["--served-model-name", "old"]})
    hold(address := release.address())
    answers = []

    def ask(way, through, stream):
        answers.append(way(through, stream))

    transport = openai.DefaultHttpxClient(trust_env=False)
    sdk = openai.OpenAI(
        base_url=f"http://{address}/v1", api_key=KEY, max_retries=0, http_client=transport
    )
    http = client(address)
    ways = [(complete, http)] * 3 + [(complete_with_sdk, sdk)]
    clients = [partial(ask, *way, stream) for way in ways for stream in (False, True)]
    with http, sdk, repeating(*clients):
        wait_for(lambda: len(answers) > 16, PATIENCE)
        release.deploy(values | {"args": ["--served-model-name", "new"]})
        so_far = len(answers)
        wait_for(lambda: len(answers) > so_far + 16, PATIENCE)

    assert (answers[0], set(answers[-8:])) == ("old", {"new"})
    assert [p["status"]["containerStatuses"][0]["restartCount"] for p in release.pods()] == [0, 0]
    print(f"Answered: {Counter(answers)}.")


def test_a_scale_from_zero_loses_no_request(release, smollm2_folder):
    release.deploy(release.add_model(smollm2_folder)[1] | {"replicas": 0})
    address, replies = release.address(), []

    def ask(stream):
        hold(address)
        return complete(http, stream)

    with client(address) as http, ThreadPoolExecutor(256) as pool:

        def arrive():
            replies.append(pool.submit(ask, stream=bool(len(replies) % 2)))
            time.sleep(0.5)

        with repeating(arrive):
            wait_for(lambda: len(replies) > 4)
            assert not release.pods()
            assert not any(reply.done() for reply in replies)
            release.scale(1)
            replies[0].result()
            held = len(replies)
            wait_for(lambda: len(replies) > held + 8)
        assert {reply.result() for reply in replies} == {"/models/model"}
        # A pod that got a request twice, or dropped one, would have a different count.
        labels = 'model_name="/models/model",reason="length"'
        counted = f"launch_server_requests_finished_total{{{labels}}} {len(replies)}.0"
        assert counted in http.get("/metrics").text.splitlines()
    print(f"Answered: {len(replies)}, of which {held} came before the first answer.")


def test_a_pod_starts_from_a_gated_model_on_the_hub(release, hub, tiny):
    release.deploy({"model": TINY, "env": [endpoint("HF_ENDPOINT", hub.url)]})
    assert greedy(release) == expected(tiny)


def test_a_pod_starts_from_a_bucket(release, bucket, bucket_access, tiny, tiny_folder):
    model = {"source": "bucket", "preset": "", "path": bucket.upload(tiny_folder)}
    release.deploy(bucket_access | {"model": model})
    assert greedy(release) == expected(tiny)


def test_the_job_fills_the_volume_for_each_revision(release, hub, tiny, tmp_path):
    release.add_volume(f"{NAME}-models")
    release.add_volume(f"{NAME}-cache")
    values = {
        "cache": {"type": "volume"},
        "env": [endpoint("HF_ENDPOINT", hub.url)],
        "volume": {"downloadResources": {"requests": {"cpu": "100m", "memory": "1Gi"}}},
    }
    release.deploy(values | {"model": TINY | {"source": "volume", "revision": hub.refs["main"]}})
    assert greedy(release) == expected(tiny)

    other = tiny_model(seed=1)
    commit = hub.publish(save_model(other, tmp_path))
    release.deploy(values | {"model": TINY | {"source": "volume", "revision": commit}})
    assert greedy(release) == expected(other) != expected(tiny)
    (pod,) = release.pods()
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0


def test_a_groups_pods_serve_as_one(release, hub, tiny):
    """This test makes the pods and their DNS names, as LeaderWorkerSet's controller would."""
    values = {"nodes": 2, "model": TINY, "env": [endpoint("HF_ENDPOINT", hub.url)]}
    resources = list(yaml.safe_load_all(release.helm("template", values=values)))
    (group,) = [resource for resource in resources if not built_in(resource)]
    template, domain = template_of(group), group["metadata"]["name"]
    names = {"clusterIP": "None", "publishNotReadyAddresses": True}
    names["selector"] = template["metadata"]["labels"]
    headless = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": domain}, "spec": names}
    release.apply(*filter(built_in, resources), headless)
    leader = {"name": "LWS_LEADER_ADDRESS", "value": f"{domain}-0.{domain}.{release.namespace}"}
    template["spec"]["containers"][0]["env"].insert(0, leader)
    for index, name in enumerate([f"{domain}-0", f"{domain}-0-1"]):
        labels = names["selector"] | {"leaderworkerset.sigs.k8s.io/worker-index": str(index)}
        spec = template["spec"] | {"hostname": name, "subdomain": domain}
        metadata = {"name": name, "labels": labels}
        release.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})

    release.kubectl("wait", "pods", "--all", "--for=condition=Ready", f"--timeout={PATIENCE}s")
    for _ in range(8):  # node 1 would answer 404
        assert greedy(release) == expected(tiny)
    with client(release.address()) as http:
        assert [node["state"] for node in http.get("/startup").json()["nodes"]] == ["ready"] * 2
    assert [p["status"]["containerStatuses"][0]["restartCount"] for p in release.pods()] == [0, 0]


@pytest.fixture(scope="module")
def known_kinds():
    """Install any CRDs in the folder $CRDS, and return the kinds that the cluster knows."""
    if folder := os.environ.get("CRDS"):
        run("kubectl", "create", "--filename", folder)
        run("kubectl", "wait", "crd", "--all", "--for=condition=Established")
    return set(run("kubectl", "api-resources", "--no-headers").split())


def shipped():
    """Collect every resource of the plain manifests and of the chart's examples, by kind."""
    texts = [path.read_text() for path in MANIFESTS.rglob("*.yaml")]
    for path in (CHART / "examples").glob("*.yaml"):
        texts.append(run("helm", "template", NAME, CHART, "--values", path))
    kinds = {}
    for resource in (each for text in texts for each in yaml.safe_load_all(text)):
        kinds.setdefault(resource["kind"], []).append(resource)
    return [pytest.param(kinds[kind], id=kind) for kind in sorted(kinds)]


@pytest.mark.parametrize("resources", shipped())
def test_the_api_server_accepts(release, known_kinds, resources):
    if (kind := resources[0]["kind"]) not in known_kinds:
        assert not built_in(resources[0])
        pytest.skip(f"CRDS has no definition of {kind}")
    for resource in resources:
        resource["metadata"].pop("namespace", None)  # KEDA's were rendered for `default`
    release.apply(*resources, options=["--dry-run=server", "--validate=strict"])
