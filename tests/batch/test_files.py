"""A job's input and output files, with the real routes over a scripted engine."""

import asyncio
import json
import os
import resource

import pytest
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from launcher.batch import input_file
from launcher.batch.job import open_job
from server.errors import LaunchError, UnavailableError
from server.frontend.lifecycle import ServedModel
from server.frontend.text.tokenizer import load_tokenizer
from server.http.local import LocalClient
from server.http.options import HttpOptions
from tests.support.scripted import EOS, VOCAB_SIZE, ScriptedEngine, ScriptedLifecycle

OPTIONS = HttpOptions(
    version="1", api_key=None, admin_api_key=None, max_running_requests=2, max_queued_requests=2,
    incremental_streaming_output=False, server_info={},
)  # fmt: skip


def line(custom_id, prompt="Hi é", **keys):
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions"}
    return json.dumps(request | {"body": {"prompt": prompt}} | keys, ensure_ascii=False)


class Batch:
    def __init__(self, folder, tokenizer):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.tokenizer, self.state = tokenizer, "ready"

    def run(self, *lines):
        """Run a job on these lines, or on the input as it is. Return the prompts that it sent."""
        if lines:
            self.input.write_text("".join(f"{text}\n" for text in lines))
        engine = ScriptedEngine([*self.tokenizer.encode("ok"), EOS])
        model = ServedModel("tiny", engine.client, self.tokenizer, VOCAB_SIZE, 8192, {})
        lifecycle = ScriptedLifecycle(model)
        lifecycle.become(self.state)
        with open_job(str(self.input), str(self.output)) as self.job:
            self.job.answer_invalid_lines()
            asyncio.run(self.job.answer_requests(LocalClient(lifecycle, OPTIONS)))
            self.job.finish()
        prompts = [submit.prompt for submit in engine.submitted]
        return sorted(self.tokenizer.decode(ids, skip_special_tokens=False) for ids in prompts)

    def results(self):
        return [json.loads(text) for text in self.output.read_bytes().splitlines()]

    def outcomes(self):
        pairs = [(result["custom_id"], result["error"] or {}) for result in self.results()]
        return sorted((custom_id or "", error.get("code", "ok")) for custom_id, error in pairs)


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return load_tokenizer(tiny_folder, tiny_folder, None)


@pytest.fixture
def batch(tmp_path, tokenizer):
    return Batch(tmp_path, tokenizer)


@pytest.mark.parametrize("stream", [False, True])
def test_results_hold_whole_replies_in_the_sdks_types(batch, stream):
    messages = [{"role": "user", "content": "Hi"}]
    batch.run(
        line("chat", url="/v1/chat/completions", body={"messages": messages, "stream": stream}),
        line("text", body={"prompt": "Hi", "stream": stream}),
        line("response", url="/v1/responses", body={"input": "Hi", "stream": stream}),
    )
    bodies = {}
    for result in batch.results():
        assert result.keys() == {"id", "custom_id", "response", "error"}
        assert result["response"].keys() == {"status_code", "request_id", "body"}
        assert (result["response"]["status_code"], result["error"]) == (200, None)
        bodies[result["custom_id"]] = result["response"]["body"]
    assert ChatCompletion.model_validate(bodies["chat"]).choices[0].message.content == "ok"
    assert Completion.model_validate(bodies["text"]).choices[0].text == "ok"
    assert Response.model_validate(bodies["response"]).output_text == "ok"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_is_read_however_it_was_saved(batch, encoding, newline):
    lines = ["", line("a", "é\u2028"), " \t", "\ufeff" + line("b", "b")]
    batch.input.write_bytes(newline.join(lines).encode(encoding))
    assert batch.run() == ["b", "é\u2028"]
    assert batch.run(line("b", "b"), json.dumps(json.loads(lines[1]), ensure_ascii=False)) == []


@pytest.mark.parametrize(
    ("text", "custom_id", "code"),
    [
        ('{"custom_id": "x", ', None, "invalid_json_line"),
        ("[1]", None, "invalid_json_line"),
        ('{"body":' + "[" * 5000, None, "invalid_json_line"),
        (line("x", "caf\udce9"), None, "invalid_json_line"),
        (line(None), None, "invalid_custom_id"),
        (line(7), None, "invalid_custom_id"),
        (line("x", method="GET"), "x", "invalid_method"),
        (line("x", url="/release_memory_occupation"), "x", "invalid_url"),
        (line("x", body="text"), "x", "invalid_body"),
        (line("a", "other"), "a", "duplicate_custom_id"),
        (line("x", "é" * 5000), None, "line_too_long"),
        (line("x", "y" * 50_000), None, "line_too_long"),
        (line("x", body={"prompt": "a", "temperature": -1}), "x", "invalid_request_error"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_line_gets_its_own_error_once(batch, monkeypatch, text, custom_id, code):
    monkeypatch.setattr(input_file, "LINE_BYTES", 10_000)
    content = "\n".join([line("a", "a"), "", text, line("b", "b")])
    batch.input.write_bytes(content.encode(errors="surrogateescape"))
    assert (batch.run(), batch.run()) == (["a", "b"], [])
    (bad,) = [result for result in batch.results() if result["error"]]
    error = BatchError.model_validate(bad["error"])
    assert (bad["custom_id"], error.code, error.line) == (custom_id, code, 3)
    assert (batch.job.total, batch.job.answered, batch.job.failed) == (3, 3, 1)
    if code == "invalid_request_error":
        assert bad["response"]["status_code"] == 400
        assert bad["response"]["body"]["error"]["param"] == error.param == "temperature"


def test_a_job_goes_on_from_wherever_its_output_was_cut(batch):
    batch.run("bad", "bad", line("a"), line("a"), line("é"))
    whole, outcomes = batch.output.read_bytes(), batch.outcomes()
    assert len({result["id"] for result in batch.results()}) == 5
    ends = [index for index, byte in enumerate(whole) if byte == ord("\n")]
    cuts = {
        1,
        20,
        whole.index("é".encode()) + 1,
        *(end + step for end in ends for step in (-1, 0, 1)),
    }
    for cut in cuts:
        batch.output.write_bytes(whole[:cut])
        batch.run()
        assert batch.outcomes() == outcomes
        assert batch.output.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut + 1) + 1])


def test_lines_may_be_added_moved_removed_or_corrected_between_runs(batch):
    batch.run(line("a", "a"), line("b", "b"), line("c", url="/wrong"))
    before = batch.output.read_bytes()
    lines = line("new", "new"), line("c", "c"), line("a", "a")
    assert (batch.run(*lines), batch.run()) == (["c", "new"], [])
    assert batch.output.read_bytes().startswith(before)
    assert (batch.job.answered, batch.job.failed) == (3, 0)


def test_a_reply_to_an_edited_request_is_not_taken_for_its_result(batch):
    batch.run(line("a", "old"))
    before = batch.output.read_bytes()
    with pytest.raises(LaunchError, match="line 2 of the input, but to a different request"):
        batch.run(line("b"), line("a", "new"))
    assert batch.output.read_bytes() == before


def test_another_programs_results_are_matched_by_custom_id(batch):
    result = {"id": "vllm-1", "custom_id": "a", "response": {"status_code": 200}, "error": None}
    batch.output.write_text(json.dumps(result) + "\r\n\r\n", encoding="utf-8-sig")
    assert batch.run(line("a", "a"), line("b", "b")) == ["b"]


@pytest.mark.parametrize(
    "content", ["notes", "notes\n", line("a"), '{"id": 1}', '{"a": ', "\0" * 10**5], ids=len
)
def test_an_output_that_is_some_other_file_is_left_alone(batch, content):
    batch.output.write_text(content)
    with pytest.raises(LaunchError, match=r"Line 1 of .* is not a batch result"):
        batch.run(line("a"))
    assert batch.output.read_text() == content


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_output_that_is_the_input_is_refused(batch, link):
    batch.input.write_text(line("a"))
    link(batch.input, batch.output)
    with pytest.raises(LaunchError, match="is the input file"):
        batch.run()
    assert batch.input.read_text() == line("a")


def test_a_missing_input_makes_no_output(batch):
    with pytest.raises(LaunchError, match=r"Cannot read .* No such file"):
        batch.run()
    assert not batch.output.exists()


def test_only_one_job_writes_to_an_output(batch):
    batch.input.write_text(line("a", "a"))
    with open_job(batch.input, batch.output), pytest.raises(LaunchError, match="Another job"):
        batch.run()
    assert batch.run() == ["a"]


def test_a_failed_write_leaves_whole_results_to_go_on_from(batch):
    batch.input.write_text("\n".join(line(str(index)) for index in range(12)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(LaunchError, match=r"Cannot write to .* File too large"):
            batch.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    kept = len(batch.results())
    assert 0 < kept == batch.job.answered
    assert len(batch.run()) == 12 - kept


@pytest.mark.parametrize("state", ["failed", "ready"])
def test_a_request_that_the_server_cannot_serve_is_left_for_the_next_run(batch, monkeypatch, state):
    async def refuse(_):
        raise UnavailableError("The model is gone.")

    batch.state = state
    with monkeypatch.context() as patch:
        patch.setattr(ScriptedLifecycle, "model", refuse)
        with pytest.raises(LaunchError, match="The model is gone"):
            batch.run(line("a", "a"))
    batch.state = "ready"
    assert (batch.results(), batch.run()) == ([], ["a"])
