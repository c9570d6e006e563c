"""The command, from exec to a token, or to one clear message."""

import asyncio
import json
import os
import pty
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import psutil
import pytest

import launcher
from tests.support.gate import Gate
from tests.support.models import copy_checkpoint, reference_logprobs
from tests.support.process import COMMAND, ServerProcess, run_command, wait_for

PROMPT = list(range(30, 50))


def assert_greedy(model, reply):
    tokens = PROMPT + reply["output_ids"]
    expected = reference_logprobs(model, tokens).argmax(1)[len(PROMPT) - 1 : -1]
    assert reply["output_ids"] == expected.tolist()


@pytest.mark.parametrize(
    ("flags", "order"),
    [
        (["serial"], ["import", "allocate", "commit", "capture", "verify"]),
        (["serial", "--weight-loader-prefetch-checkpoints"], ["import", "allocate", "prefetch"]),
        (["overlap", "--weight-loader-disable-mmap"], ["allocate", "capture", "commit", "verify"]),
        (["overlap"], ["allocate", "capture", "commit", "verify", "detach"]),
        (["stream", "--weight-loader-drop-cache-after-load"], ["commit", "verify", "detach"]),
    ],
    ids=["serial", "serial-prefetch", "overlap-unmapped", "overlap", "stream"],
)
def test_every_mode_gives_the_same_tokens(tiny, tiny_folder, flags, order):
    with ServerProcess(tiny_folder, "--startup-weight-load-mode", *flags) as server:
        assert_greedy(tiny, server.wait_ready().generate(PROMPT))
        assert_greedy(tiny, server.wait_settled().generate(PROMPT))
        report = server.startup()
    phases = {phase["name"]: phase for phase in report["phases"]}
    assert report["mode"] == flags[0]
    assert ("prefetch" in phases) == (flags != ["serial"])
    for earlier, later in pairwise(order):
        assert phases[earlier]["end_s"] <= phases[later]["start_s"]


def phase_states(server):
    return {phase["name"]: phase["state"] for phase in wait_for(server.startup)["phases"]}


@pytest.mark.parametrize("mode", ["overlap", "stream"])
def test_prefetch_does_not_wait_for_the_ranks(tiny_folder, tmp_path, mode):
    gate = Gate(tmp_path, "import")
    with ServerProcess(tiny_folder, "--startup-weight-load-mode", mode, env=gate.env) as server:
        wait_for(lambda: phase_states(server).get("prefetch") == "done")
        assert phase_states(server)["import"] == "running"


@pytest.mark.parametrize("load_format", ["dummy", "fastsafetensors"])
def test_formats_with_readers_of_their_own_run_in_a_real_rank(tiny, tiny_folder, load_format):
    with ServerProcess(tiny_folder, "--load-format", load_format) as server:
        reply = server.wait_settled().generate(PROMPT, ignore_eos=True)
        dummy = server.http.get("/model_info").json()["dummy_weights"]
        assert dummy == ("dummy ones" in server.log) == (load_format == "dummy")
    assert len(reply["output_ids"]) == 8
    if not dummy:
        assert_greedy(tiny, reply)


def test_a_request_is_held_while_probes_answer_and_the_trace_shows_it_all(
    tiny, tiny_folder, tmp_path
):
    gate, trace = Gate(tmp_path, "verify"), tmp_path / "trace.json"
    flags = ("--startup-trace", trace, "--log-format", "json")
    with ServerProcess(tiny_folder, *flags, env=gate.env) as server, ThreadPoolExecutor() as pool:
        wait_for(server.startup)
        reply = pool.submit(server.generate, PROMPT)
        gate.wait(server)
        wait_for(lambda: phase_states(server)["api"] == phase_states(server)["tokenizer"] == "done")
        assert server.http.get("/livez").status_code == 200
        assert server.http.get("/readyz").status_code == 503
        assert not reply.done()
        gate.open()
        assert_greedy(tiny, reply.result())
        server.wait_settled().process.terminate()
        assert server.process.wait(30) == 0
        messages = [json.loads(line)["message"] for line in server.log.splitlines()]
    assert any(message.startswith("Mode: stream (") for message in messages)
    assert any("waited for (#): " in message and "verify" in message for message in messages)
    events = json.loads(trace.read_text())["traceEvents"]
    lanes = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    where = {event["name"]: lanes[event["pid"]] for event in events if event["ph"] == "X"}
    assert where.items() >= {"resolve": "io", "tokenizer": "front", "detach": "rank 0"}.items()


def test_a_terminal_gets_live_progress_and_the_ipv6_loopback_works(tiny_folder, tmp_path):
    gate = Gate(tmp_path, "import")  # A quick start ends before anything is drawn.
    ours, theirs = pty.openpty()
    command = [*COMMAND, tiny_folder, "--port", "0", "--host", "::1" if has_ipv6() else "127.0.0.1"]
    environment = os.environ | {"TERM": "xterm"} | gate.env
    with subprocess.Popen(command, stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        while b"waited for" not in screen:
            screen += os.read(ours, 1 << 16)
            if b"verify" in screen:  # Only the live display names a phase that has not begun.
                gate.open()
        url = screen.partition(b" s at ")[2].split()[0].decode()
        assert httpx.get(f"{url}/readyz", trust_env=False).status_code == 200
        process.send_signal(signal.SIGINT)
    os.close(ours)
    assert process.returncode == 0
    assert b"\x1b[2K" in screen


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def assert_refused(result, status, message):
    assert result.returncode == status
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--prot", "1"], 2, "Did you mean --port?"),
        (["--cpu-offload-gb", "1", "--device", "cpu"], 2, "needs a GPU"),
        (["--attention-backend", "triton", "--device", "cpu"], 2, "does not run on"),
        (["--startup-weight-load-mode=stream", "--weight-loader-disable-mmap"], 2, "forbids"),
        (["--startup-trace", "/no/such/trace.json"], 1, "Cannot write --startup-trace"),
        (["--device", "cuda", "--base-gpu-id", "63"], 1, "call for 64 GPUs"),
        (["--tp-size", "3"], 1, "1, 2"),
    ],
)
def test_a_setting_that_cannot_work_gets_one_message(tiny_folder, tmp_path, flags, status, message):
    result = run_command(tiny_folder, "--port", 0, "--cache-dir", tmp_path, *flags)
    assert_refused(result, status, message)


def test_a_start_that_takes_too_long_names_its_phase(tiny_folder, tmp_path):
    gate = Gate(tmp_path, "import")
    result = run_command(tiny_folder, "--port", 0, "--startup-timeout", 0.01, env=gate.env)
    assert_refused(result, 1, "--startup-timeout (0.01 s) ran out during import")


def test_a_wrong_path(tmp_path):
    assert_refused(run_command(tmp_path / "nothing", "--port", 0), 1, str(tmp_path / "nothing"))


def test_a_port_in_use(tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_command(tiny_folder, "--port", taken.getsockname()[1])
    assert_refused(result, 1, "Address already in use")
    assert len(result.stderr.splitlines()) == 1


def test_too_little_memory(tiny_folder, tmp_path):
    path = copy_checkpoint(tiny_folder, tmp_path / "huge") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": 1 << 30}))
    result = run_command(path.parent, "--load-format", "dummy", "--device", "cpu", "--port", 0)
    assert_refused(result, 1, "Too little memory")


def test_warm_cache_starts_once_and_exits(tiny_folder, tmp_path):
    result = run_command(tiny_folder, "--warm-cache", "--cache-dir", tmp_path / "cache")
    assert result.returncode == 0, result.stderr
    assert "Ready in" in result.stderr
    assert "http://" not in result.stderr


def test_the_python_api(tiny, tiny_folder, tmp_path):
    async def use(folder):
        async with (
            launcher.launch(launcher.Settings(model_path=folder, port=0)) as server,
            httpx.AsyncClient(base_url=server.url, trust_env=False) as client,
        ):
            assert (await client.get("/readyz")).status_code == 200
            body = {"input_ids": PROMPT, "sampling_params": {"temperature": 0}}
            return (await client.post("/generate", json=body)).json()

    before = psutil.Process().children()
    assert_greedy(tiny, asyncio.run(use(tiny_folder)))
    with pytest.raises(launcher.LaunchError, match="nothing"):
        asyncio.run(use(tmp_path / "nothing"))
    assert psutil.Process().children() == before


def test_bfloat16_on_the_plainest_instruction_set(smollm2_folder):
    with ServerProcess(smollm2_folder, env={"LAUNCH_SERVER_CPU_ISA": "plain"}) as server:
        for wait in (server.wait_ready, server.wait_settled):
            assert (
                wait().generate("The capital of France is", max_new_tokens=2)["text"] == " Paris."
            )
