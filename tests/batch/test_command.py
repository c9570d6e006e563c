"""`launch-server run-batch` as a process, with a real model."""

import json
import signal
import subprocess

import psutil
import pytest

from tests.support.models import reference_logprobs
from tests.support.pooling import assert_close, hidden_states, save_classifier
from tests.support.process import COMMAND, run_command, wait_for

PROMPT = [3, 250, 17, 130]
EXHAUSTIVE = pytest.mark.exhaustive


def write_requests(folder, url, bodies):
    """Return the flags that name the new input and its output."""
    lines = (
        {"custom_id": str(index), "url": url, "body": body} for index, body in enumerate(bodies)
    )
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return "-i", str(folder / "in.jsonl"), "-o", str(folder / "out.jsonl")


def replies(folder):
    results = map(json.loads, (folder / "out.jsonl").read_bytes().splitlines())
    ordered = sorted(results, key=lambda result: int(result["custom_id"]))
    return [result["response"]["body"] for result in ordered]


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, *(pytest.param(n, marks=EXHAUSTIVE) for n in (signal.SIGINT, signal.SIGKILL))],
)
def test_a_stopped_job_goes_on_and_answers_each_request_once(tiny, tiny_folder, tmp_path, number):
    body = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    lengths = [1, 2] + [50] * 40
    bodies = [body | {"max_tokens": length} for length in lengths]
    flags = "run-batch", "--model", str(tiny_folder), "--max-num-seqs", "2"
    flags += write_requests(tmp_path, "/v1/completions", bodies)
    output = tmp_path / "out.jsonl"
    with subprocess.Popen([*COMMAND, *flags], stderr=subprocess.PIPE, text=True) as job:
        wait_for(lambda: output.exists() and output.stat().st_size)
        front = psutil.Process(job.pid)
        ranks = [child for child in front.children() if "launcher.worker" in child.cmdline()]
        ranks[0].suspend()  # The job cannot finish before the signal.
        assert front.net_connections() == ranks[0].net_connections() == []
        job.send_signal(number)
        log = job.communicate(timeout=60)[1]
    if number != signal.SIGKILL:
        assert (job.returncode, "Run the command again" in log) == (1, True), log
    assert "Traceback" not in log
    before = output.read_bytes()
    rerun = run_command(*flags)
    assert (rerun.returncode, rerun.stdout) == (0, ""), rerun.stderr
    assert "42 of 42 requests have a result (0 failed)" in rerun.stderr
    assert output.read_bytes().startswith(before)
    outputs = [reply["choices"][0]["token_ids"] for reply in replies(tmp_path)]
    assert list(map(len, outputs)) == lengths
    assert outputs[-1] == reference_logprobs(tiny, PROMPT + outputs[-1]).argmax(1)[3:-1].tolist()


@EXHAUSTIVE
def test_embeddings(tiny, tiny_folder, tmp_path):
    files = write_requests(tmp_path, "/v1/embeddings", [{"input": PROMPT}])
    assert run_command("run-batch", tiny_folder, "--is-embedding", *files).returncode == 0
    state = hidden_states(tiny.model, PROMPT)[-1]
    assert_close(replies(tmp_path)[0]["data"][0]["embedding"], state / state.norm())


@EXHAUSTIVE
def test_reranking(tmp_path):
    save_classifier(tmp_path / "model")
    files = write_requests(tmp_path, "/rerank", [{"query": "a", "documents": ["b", "c"]}])
    assert run_command("run-batch", tmp_path / "model", *files).returncode == 0
    assert {result["index"] for result in replies(tmp_path)[0]["results"]} == {0, 1}


def test_a_job_with_nothing_to_send_loads_no_model_and_may_use_pipes(tmp_path):
    command = [*COMMAND, "run-batch", tmp_path / "none", "-i", "/dev/stdin", "-o", "/dev/stdout"]
    job = subprocess.run(command, input=b"bad\n", capture_output=True, timeout=60, check=True)
    assert json.loads(job.stdout)["error"]["code"] == "invalid_json_line"


@pytest.mark.parametrize(
    ("flags", "message"),
    [("-i a", "-o/--output-file"), ("-i a -o b --dry-run", "cannot be used with run-batch")],
)
def test_a_wrong_command_line_exits_with_2(flags, message):
    result = run_command("run-batch", *flags.split())
    assert (result.returncode, message in result.stderr) == (2, True)
