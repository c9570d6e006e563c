"""An `objects-v1` cache that a release wrote is opened as it is, and nothing is fetched.

fe03ce6 wrote this one in `launch-server s3://released/model --warm-cache --download-dir FOLDER`.
"""

import hashlib
import json
import shutil
from pathlib import Path

import httpx
from obstore.store import S3Store
from transformers import AutoModelForCausalLM

from tests.support.models import reference_logprobs
from tests.support.process import ServerProcess

CACHE = Path(__file__).parent / "fe03ce6" / "objects-v1"


def cached_objects():
    """Return each object's content by its name. An object's ETag is the MD5 of its content."""
    contents = [path.read_bytes() for path in CACHE.glob("*/*.object")]
    by_etag = {f'"{hashlib.md5(content).hexdigest()}"': content for content in contents}
    (listing,) = CACHE.glob("*/listing.json")
    objects = json.loads(listing.read_text())[""]["objects"]
    return {name: by_etag[listed["etag"]] for name, listed in objects.items()}


def contents_of(cache):
    files = [path for path in cache.glob("*/*") if path.suffix != ".lock"]
    return {path.relative_to(cache): path.read_bytes() for path in files}


def test_a_start_asks_the_bucket_only_for_its_listing(bucket, s3_endpoint, tmp_path):
    httpx.put(f"{s3_endpoint}/released", trust_env=False).raise_for_status()
    store = S3Store("released", endpoint=s3_endpoint, client_options={"allow_http": True})
    (folder := tmp_path / "model").mkdir()
    for name, content in cached_objects().items():
        store.put(f"model/{name}", content)
        (folder / name).write_bytes(content)
    cache = shutil.copytree(CACHE, tmp_path / "downloads" / CACHE.name)

    with ServerProcess("s3://released/model", "--download-dir", cache.parent) as server:
        tokens = server.wait_settled().generate([1, 2, 3], ignore_eos=True)["output_ids"]

    model = AutoModelForCausalLM.from_pretrained(folder)
    assert tokens == reference_logprobs(model, [1, 2, 3, *tokens]).argmax(1)[2:-1].tolist()
    assert ["list-type" in request.path for request in bucket.proxy.requests] == [True]
    assert contents_of(cache) == contents_of(CACHE)
