"""Planning and fetching from a real S3 server, through a proxy that breaks things."""

import asyncio
import logging
import traceback

import boto3
import pytest
import torch

from launcher.checkpoint.sources import retry
from launcher.checkpoint.sources.bucket import store
from launcher.settings.fields import Settings
from launcher.tasks.progress import Progress
from server.errors import LaunchError, UsageError
from tests.support.editing import (
    described,
    edit_tensors,
    flip_last_byte,
    shard,
    to_pickle,
    write_sums,
)
from tests.support.pooling import write_modules
from tests.support.proxy import Answer
from tests.support.remote import WEIGHTS, fetched_bytes, has_the_weights_of, stream
from tests.support.s3 import KEY_ID, SECRET


def s3_error(status, code, more=""):
    return Answer(status, f"<Error><Code>{code}</Code>{more}</Error>")


def test_the_plan_and_the_tokenizer_need_only_headers_and_no_disk(bucket, folder, resolve):
    shards = shard(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/terse.jinja").write_text("{{ messages[0].content }}")
    url = bucket.upload(folder, "a model/v1.0")
    snapshot = resolve(url + "/", chat_template="terse")
    assert snapshot.weights.plan.ranks == resolve(folder).weights.plan.ranks
    assert [file.path for file in snapshot.weights.files] == [f"{url}/{name}" for name in shards]
    assert sorted(bucket.proxy.weight_spans()) == [(name, (0, 64 << 10)) for name in shards]
    assert len(snapshot.load_tokenizer().encode("abc")) == 3
    assert len(resolve(folder, tokenizer_path=url).load_tokenizer().encode("abc")) == 3


def test_a_faulty_model_is_refused_by_its_url(bucket, folder, resolve):
    with edit_tensors(folder) as tensors:
        del tensors["model.norm.weight"]
    with pytest.raises(LaunchError, match=r"lack model\.norm\.weight"):
        resolve(bucket.upload(folder))
    (folder / "config.json").write_text("{")
    with pytest.raises(LaunchError, match=f"^s3://{bucket.name}/model/config.json is not valid"):
        resolve(bucket.upload(folder))


def test_each_planned_byte_is_fetched_once_and_no_other(bucket, folder, resolve, small_chunks):
    with edit_tensors(folder) as tensors:
        tensors["model.mtp.fc.weight"] = skipped = torch.ones(64, 128)
    snapshot = resolve(bucket.upload(folder), tp_size=2)
    bucket.proxy.requests.clear()
    assert has_the_weights_of(snapshot, downloader := stream(snapshot), folder)
    assert fetched_bytes(bucket.proxy) == (folder / WEIGHTS).stat().st_size - skipped.nbytes
    first = snapshot.weights.plan.ranks[0][0].pieces[0].source.offset  # lm_head lies before it
    assert 0 < downloader.plan.ranges[0].start <= first < downloader.plan.ranges[0].stop


def test_gs_reads_by_the_same_protocol(bucket, folder, resolve, monkeypatch):
    """GCS's XML API lists and reads as S3 does, so the S3 server can stand in."""
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, bucket.proxy.url.removeprefix("http://"))
    monkeypatch.setenv("GOOGLE_BASE_URL", bucket.proxy.url)
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "anything")
    snapshot = resolve(bucket.upload(folder).replace("s3:", "gs:"))
    assert has_the_weights_of(snapshot, stream(snapshot), folder)


@pytest.mark.parametrize("odd", ["/logs", "Icon\t", "../notes", "1_Pooling//old"])
def test_an_oddly_named_object_is_passed_over(bucket, s3_endpoint, folder, resolve, odd):
    shard(folder)
    write_modules(folder, Pooling={"pooling_mode": "mean"})
    url, local = bucket.upload(folder), resolve(folder)
    client = boto3.client("s3", endpoint_url=s3_endpoint, region_name="us-east-1")
    client.put_object(Bucket=bucket.name, Key=f"model/{odd}", Body=b"")
    with pytest.raises(LaunchError, match="cannot be listed"):
        store.Store(url).list("1_Pooling" if "Pooling" in odd else "")
    snapshot = resolve(url)
    assert (snapshot.task, snapshot.tokenizer_digest()) == (local.task, local.tokenizer_digest())
    assert has_the_weights_of(snapshot, stream(snapshot), folder)
    snapshot.check_unchanged()


def test_a_stream_reports_data_only_once_some_has_arrived(bucket, folder, resolve):
    async def download():
        running = asyncio.create_task(opened.run(Progress()))
        await opened.plan()
        _, waiting = await asyncio.wait([asyncio.create_task(opened.wait_for_data())], timeout=0.1)
        bucket.proxy.holds = lambda request: False
        await asyncio.gather(running, *waiting)
        assert waiting

    opened = resolve(bucket.upload(folder)).weights.open_stream(readers=1, window=0)
    bucket.proxy.holds = lambda request: True
    asyncio.run(download())


def test_a_long_listing_is_paged(bucket, folder, resolve, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    assert resolve(bucket.upload(folder)).weights.checkpoints[0].selection.names == (WEIGHTS,)
    assert sum("continuation-token" in each.path for each in bucket.proxy.requests) >= 2


@pytest.mark.parametrize("fault", [Answer(429), s3_error(503, "SlowDown"), "drop", "hang"])
def test_a_failed_request_is_tried_again(bucket, folder, resolve, monkeypatch, fault):
    monkeypatch.setattr(store, "STALL_SECONDS", 0.5)
    url = bucket.upload(folder)
    bucket.proxy.fail("list-type", fault)
    snapshot = resolve(url)
    bucket.proxy.fail(WEIGHTS, fault)
    assert has_the_weights_of(snapshot, stream(snapshot), folder)
    assert bucket.proxy.faults == []


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_body_that_breaks_again_goes_on_from_where_it_stopped(
    bucket, folder, resolve, monkeypatch, fault
):
    monkeypatch.setattr(store, "STALL_SECONDS", 1)
    snapshot, size = resolve(bucket.upload(folder)), (folder / WEIGHTS).stat().st_size
    bucket.proxy.requests.clear()
    bucket.proxy.fail(WEIGHTS, fault, fault)
    assert has_the_weights_of(snapshot, stream(snapshot), folder)
    spans = [span for _, span in bucket.proxy.weight_spans()]
    assert spans == [(0, size), (0, size), (size // 2, size)]


def test_a_read_is_tried_again_but_not_for_ever(bucket, folder, resolve, monkeypatch):
    snapshot = resolve(bucket.upload(folder))
    bucket.proxy.fail(WEIGHTS, Answer(500), "cut", "drop")
    assert has_the_weights_of(snapshot, stream(snapshot), folder)
    monkeypatch.setattr(retry, "PATIENCE", 0.05)
    bucket.proxy.fail(WEIGHTS, *[s3_error(503, "SlowDown")] * 50)
    with pytest.raises(LaunchError, match=r"HTTP 503 SlowDown .* Try again later"):
        stream(snapshot)


def test_a_replaced_object_is_never_mixed_in(bucket, folder, resolve):
    snapshot = resolve(bucket.upload(folder))
    snapshot.check_unchanged()
    flip_last_byte(folder / WEIGHTS)
    bucket.upload(folder)
    for use in (snapshot.check_unchanged, lambda: stream(snapshot)):
        with pytest.raises(LaunchError, match=f"model/{WEIGHTS} has been replaced"):
            use()


def test_a_store_that_ignores_the_condition_is_caught_too(bucket, folder, resolve):
    snapshot, size = resolve(bucket.upload(folder)), (folder / WEIGHTS).stat().st_size
    headers = {
        "content-range": f"bytes 0-{size - 1}/{size}",
        "etag": '"another"',
        "last-modified": "Thu, 01 Jan 2026 00:00:00 GMT",
    }
    bucket.proxy.fail(WEIGHTS, Answer(206, "x" * size, tuple(headers.items())))
    with pytest.raises(LaunchError, match="has been replaced"):
        stream(snapshot)


def test_a_pickle_and_checksums_work_from_memory(bucket, folder, resolve):
    to_pickle(folder)
    write_sums(folder, "pytorch_model.bin")
    snapshot = resolve(url := bucket.upload(folder))
    snapshot.weights.download(Progress())
    snapshot.weights.verify_checksums(Progress())
    assert described(snapshot).weights.plan.ranks == described(resolve(folder)).weights.plan.ranks
    snapshot.weights.release()
    assert snapshot.weights.missing_bytes
    flip_last_byte(folder / "pytorch_model.bin")
    (snapshot := resolve(bucket.upload(folder))).weights.download(Progress())
    with pytest.raises(LaunchError, match=f"^{url}/pytorch_model.bin is corrupt.*Upload it again"):
        snapshot.weights.verify_checksums(Progress())


def test_each_mistake_is_named_with_its_remedy_and_no_secret(
    bucket, folder, resolve, monkeypatch, caplog
):
    def failure(url, fault=None):
        bucket.proxy.fail("", *[fault] * bool(fault))
        with pytest.raises(LaunchError) as caught, caplog.at_level(logging.DEBUG, "launcher"):
            resolve(url)
        shown = "".join(traceback.format_exception(caught.value)) + caplog.text
        assert KEY_ID not in shown
        assert SECRET not in shown
        assert "\n" not in str(caught.value)
        return str(caught.value)

    monkeypatch.setattr(store, "LISTING_RETRIES", 0)
    url = bucket.upload(folder)
    assert "There is no bucket absent" in failure("s3://absent/model")
    assert f"Did you mean {url}?" in failure(url[:-1])
    assert "holds the model's config.json" in failure(f"{url}/x/y")
    assert f"is a file. Give the model's prefix, such as {url}." in failure(f"{url}/{WEIGHTS}")
    assert "Set AWS_REGION" in failure(url, Answer(301))
    wrong_region = s3_error(400, "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>")
    assert "Set AWS_REGION to eu-west-1" in failure(url, wrong_region)
    wrong_key = s3_error(403, "InvalidAccessKeyId", f"<AWSAccessKeyId>{KEY_ID}</AWSAccessKeyId>")
    assert "InvalidAccessKeyId). Check AWS_ACCESS_KEY_ID" in failure(url, wrong_key)
    assert "response is malformed" in failure(url, Answer(200, "a login page"))
    odd = "<R><CommonPrefixes><Prefix>model//</Prefix></CommonPrefixes></R>"
    assert "a doubled slash" in failure(f"{url}/empty", Answer(200, odd))
    bucket.proxy.close()
    assert "was refused. Check the network, and AWS_ENDPOINT_URL" in failure(url)


@pytest.mark.parametrize("url", ["az://c/m?sig=hidden", "s3://id:hidden@b/m", "https://h/m?hidden"])
def test_a_url_with_a_secret_is_refused_unquoted(url):
    named = ({"models": [url]}, {"models": [f"a={url}"]}, {"lora_paths": [f"a={url}"]})
    for settings in ({"model_path": url}, {"tokenizer_path": url}, *named):
        with pytest.raises(UsageError, match="takes no credentials") as caught:
            Settings(**settings)
        assert "hidden" not in str(caught.value)


@pytest.mark.parametrize("url", ["s3://", "ftp://b/m", "s3://b//m", "gs://b/../m"])
def test_any_other_url_is_told_the_form(url):
    with pytest.raises(UsageError, match="Give s3://BUCKET/PREFIX"):
        Settings(model_path=url)
