"""The real Codex and Claude Code run tools through the server. `make test-agents` runs this.

Their settings come from the guide for coding agents, so that it stays correct.
"""

import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.agent_model import save_agent_model, xml_call
from tests.support.process import ServerProcess, wait_for
from tests.support.scripted import metrics

GUIDE = (Path(__file__).parents[3] / "docs/guides/coding-agents.md").read_text()
NO_TELEMETRY = """
[analytics]
enabled = false
[feedback]
enabled = false
[otel]
exporter = "none"
metrics_exporter = "none"
"""
CODEX = ("codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write")
CODEX += ("--config", "check_for_update_on_startup=false")
CLAUDE = ("claude", "--disallowed-tools", "WebSearch", "--allowed-tools", "Bash", "--print")
WRITE = "echo written > note.txt"
PATCH = "*** Begin Patch\n*** Add File: note.txt\n+written\n*** End Patch"
ANSWER, SECOND_ANSWER = "The note is ready.", "You are welcome."
RESUME = {"codex": ("resume", "--last"), "claude": ("--continue",)}
CACHE_SLACK = 64  # tokens at the end of a prompt that may not fill a page
# Each case has a command, the model's calls, and a part of the next-to-last call's result.
CASES = {
    "codex": (
        CODEX,
        [xml_call("goals.get_goal"), xml_call("exec_command", cmd=WRITE)],
        "remainingTokens",
    ),
    # Codex offers its custom tool and its tool search only to a model whose name it knows.
    "codex-patch": (
        (*CODEX, "--model", "gpt-5.5"),
        [
            xml_call("tool_search", query="get goal"),
            xml_call("goals.get_goal"),
            xml_call("apply_patch", input=PATCH),
        ],
        "remainingTokens",
    ),
    "claude": (
        CLAUDE,
        [
            xml_call("ToolSearch", query="select:CronList"),
            xml_call("CronList"),
            xml_call("Bash", command=WRITE),
        ],
        "No scheduled jobs",
    ),
}


@pytest.fixture(scope="module", autouse=True)
def only_loopback():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "Use `make test-agents`, which gives the agents no network."
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def start_server(folder, calls, *flags):
    model = save_agent_model(folder / "model", [*calls, ANSWER, SECOND_ANSWER])
    guide_flags = re.search(r"(?m)^launch-server \S+ (.*)", GUIDE)[1].split()
    return ServerProcess(model, *guide_flags, *flags)


def run_agent(server, folder, command, task):
    guide = GUIDE.replace("http://127.0.0.1:30000", server.url)
    for name in ("home/.codex", "project", "tmp"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    settings = re.search(r"(?s)```toml\n(.*?)```", guide)[1]
    (folder / "home/.codex/config.toml").write_text(settings + NO_TELEMETRY)
    environment = {  # Nothing else is inherited, so no key or proxy of the developer's is.
        "PATH": f"{os.environ['AGENTS_BIN']}:{os.environ['PATH']}",
        "HOME": str(folder / "home"),
        "TMPDIR": str(folder / "tmp"),
        "DISABLE_TELEMETRY": "1",
        **dict(re.findall(r"(?m)^export (\w+)=(.*)", guide)),
    }
    return subprocess.run(
        [*command, task],
        cwd=folder / "project",
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def prompt_lengths(server):
    return [int(length) for length in re.findall(r" prompt_tokens=(\d+)", server.log)]


def cached_tokens(server):
    return metrics(server.http)["prefix_hit_tokens_total"]


@pytest.mark.parametrize("case", CASES)
def test_an_agent_runs_tools_and_hits_the_prefix_cache(tmp_path, case):
    command, calls, result_text = CASES[case]
    note, requests = tmp_path / "project/note.txt", len(calls) + 1
    with start_server(tmp_path, calls) as server:
        server.wait_ready()
        for run, task in enumerate(["Write a note.", "Please leave me another note."]):
            cached_before = cached_tokens(server)
            result = run_agent(server, tmp_path, command, task)
            output = result.stdout + result.stderr + server.log
            assert (result.returncode, ANSWER in result.stdout) == (0, True), output
            assert note.read_text() == "written\n", output
            note.unlink()
            # Claude Code retries after a 400 without the features that it suspects.
            assert not re.search(r'"POST [^"]*" [45]', server.log), output

            wait_for(lambda run=run: len(prompt_lengths(server)) >= (run + 1) * requests)
            prompts = prompt_lengths(server)[run * requests :]
            cached = cached_tokens(server) - cached_before
            print(f"{case}, run {run + 1}: prompts of {prompts} tokens, {cached:.0f} cached")
            # Each request reuses the whole previous prompt. The second run's first request also
            # reuses what comes before the task.
            expected = sum(prompts[:-1]) - CACHE_SLACK * len(calls) + run * 0.7 * prompts[0]
            assert (len(prompts), cached >= expected) == (requests, True), output

        cached_before = cached_tokens(server)
        result = run_agent(server, tmp_path, (*command, *RESUME[command[0]]), "Thank you.")
        assert SECOND_ANSWER in result.stdout, result.stdout + result.stderr + server.log
        # The template now drops the first turn's reasoning, so only its first prompt is reused.
        assert cached_tokens(server) - cached_before >= prompts[0] - CACHE_SLACK
    transcripts = (path.read_text() for path in (tmp_path / "home").rglob("*.jsonl"))
    assert sum(result_text in transcript for transcript in transcripts) == 2


@pytest.mark.parametrize(
    ("command", "message"), [(CODEX, "ran out of room"), (CLAUDE, "Prompt is too long")]
)
def test_an_agent_recognizes_a_context_overflow(tmp_path, command, message):
    with start_server(tmp_path, [], "--context-length", 1024) as server:
        result = run_agent(server.wait_ready(), tmp_path, command, "Write a note.")
    assert message in result.stdout + result.stderr
