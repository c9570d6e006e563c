"""What a pod finds when it replaces a deleted one: `make test-cluster`."""

import stat
from pathlib import Path

import pytest

from tests.support.cluster import (
    NAME,
    PATIENCE,
    TINY,
    client,
    endpoint,
    expected,
    generation,
    hold,
    run,
)
from tests.support.process import wait_for

pytestmark = pytest.mark.timeout(3 * PATIENCE)

SYSTEM_PROMPT = list(range(10, 106))
SAVED = len(SYSTEM_PROMPT)


@pytest.fixture
def node_folder(release):
    """Return a folder as `mkdir` leaves it, so that only fsGroup lets a pod write to it."""
    folder = Path("/var/lib", release.namespace)
    folder.mkdir(mode=0o755)
    return folder


def ask(release, model, question):
    """Check the answer against transformers', and return the number of cached tokens."""
    hold(address := release.address())
    with client(address) as http:
        body = generation(SYSTEM_PROMPT + question)
        reply = http.post("/generate", json=body).raise_for_status().json()
    assert reply["output_ids"] == expected(model, body["input_ids"])
    return reply["meta_info"]["cached_tokens"]


def scale_to_zero(release):
    release.scale(0)
    wait_for(lambda: not release.pods(), PATIENCE)


def test_a_new_pod_finds_a_hub_model_and_its_prefixes_on_the_node(release, hub, tiny, node_folder):
    caches = {"cache": {"type": "node"}, "prefixCache": {"type": "node"}}
    caches["nodeCache"] = {"path": str(node_folder)}
    release.deploy(caches | {"model": TINY, "env": [endpoint("HF_ENDPOINT", hub.url)]})
    assert ask(release, tiny, [5, 6, 7]) == 0
    assert any(path.endswith(".safetensors") for _, path, _ in hub.requests)

    scale_to_zero(release)
    hub.requests.clear()
    release.scale(1)
    assert ask(release, tiny, [8, 9]) == SAVED
    assert hub.requests == []
    saved = node_folder / "prefixes" / "prefixes-v1"
    for path in saved, *saved.rglob("*"):
        assert (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode) & 0o077) == (10001, 0), path


def test_a_new_pod_finds_a_bucket_model_on_the_node_and_its_prefixes_in_a_claim(
    release, bucket, bucket_access, tiny, tiny_folder, node_folder
):
    release.add_volume(f"{NAME}-prefixes")
    values = {
        "model": {"source": "bucket", "preset": "", "path": bucket.upload(tiny_folder)},
        "nodeCache": {"path": str(node_folder)},
        "prefixCache": {"type": "volume"},
    }
    release.deploy(bucket_access | values)
    assert ask(release, tiny, [5, 6, 7]) == 0
    assert bucket.proxy.weight_spans()

    scale_to_zero(release)
    bucket.proxy.requests.clear()
    release.scale(1)
    assert ask(release, tiny, [8, 9]) == SAVED
    assert not bucket.proxy.weight_spans()


def import_image(folder, name, scratch):
    """Build an image of a model as the guide does, and put it on the node."""
    (scratch / "Dockerfile").write_text("FROM scratch\nCOPY --chmod=755 . /\n")
    (scratch / "containers.conf").write_text(f'[network]\nnetwork_config_dir = "{scratch}"\n')
    buildah = ["env", f"CONTAINERS_CONF={scratch}/containers.conf", "BUILDAH_ISOLATION=chroot"]
    buildah += ["buildah", "--storage-driver=vfs"]
    run(*buildah, "build", "--file", scratch / "Dockerfile", "--tag", name, folder)
    run(*buildah, "push", name, f"docker-archive:{scratch}/image.tar:{name}")
    run("ctr", "--namespace=k8s.io", "images", "import", scratch / "image.tar")


def test_a_new_pod_mounts_an_image_and_finds_its_prefixes_in_a_bucket(
    release, bucket, bucket_access, tiny, tiny_folder, tmp_path
):
    import_image(tiny_folder, image := "localhost/tiny:1", tmp_path)
    model = {"source": "image", "preset": "", "image": {"reference": image}}
    prefixes = {"type": "bucket", "url": f"s3://{bucket.name}/prefixes"}
    release.deploy(bucket_access | {"model": model, "prefixCache": prefixes})
    assert ask(release, tiny, [5, 6, 7]) == 0

    scale_to_zero(release)
    release.scale(1)
    assert ask(release, tiny, [8, 9]) == SAVED
