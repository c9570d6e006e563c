import pytest

from tests.support import fake_hub
from tests.support.cluster import KEY, Release, endpoint
from tests.support.s3 import KEY_ID, SECRET


@pytest.fixture
def release(request):
    failures = request.session.testsfailed
    with Release() as release:
        yield release
        if request.session.testsfailed > failures:
            print(release.report())


@pytest.fixture
def hub(tiny_folder):
    with fake_hub.FakeHub() as hub:
        hub.token = KEY
        hub.publish(tiny_folder)
        yield hub


@pytest.fixture
def bucket_access(release, bucket):
    """Return the values that let the release's pods use the bucket."""
    release.add_secret("bucket", {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET})
    return {
        "env": [endpoint("AWS_ENDPOINT_URL", bucket.proxy.url)],
        "envFrom": [{"secretRef": {"name": "bucket"}}],
    }
