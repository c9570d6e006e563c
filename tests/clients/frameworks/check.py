"""Checks the frameworks against a real server. `make test-clients` runs this."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.clients.frameworks import apps
from tests.support.pooling import save_classifier, save_embedder
from tests.support.process import ServerProcess
from tests.support.speller import ANSWER, ARGUMENTS, save_speller

RAG_GUIDE = Path(__file__).parents[3] / "docs/guides/rag.md"


def run_app(server, *arguments):
    environment = {  # Nothing is inherited, so no key, proxy or exporter of the developer's is.
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "secret",
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": "secret",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "PYDANTIC_AI_NO_VERSION_CHECK": "1",
        "PYDANTIC_AI_NO_BANNER": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "DO_NOT_TRACK": "1",
        "OTEL_SDK_DISABLED": "true",
    }
    command = [os.environ["CLIENTS_PYTHON"], "-I", apps.__file__, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr + server.log
    return result.stdout.splitlines()


@pytest.mark.parametrize("name", apps.APPS)
def test_a_tool_loop_whole_and_streamed(server, name):
    expected = json.dumps({"asked": [ARGUMENTS["city"]], "report": ANSWER})
    assert run_app(server, "tool-loop", name) == [expected] * 2


@pytest.mark.parametrize("name", apps.OVERFLOWS)
def test_a_context_overflow_raises_the_frameworks_own_error(server, name):
    assert run_app(server, "overflow", name) == ["overflow"] * 4


def code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", RAG_GUIDE.read_text(), re.DOTALL)


def test_the_rag_guide_runs_and_its_second_question_hits_the_prefix_cache(tmp_path):
    config = yaml.safe_load(code_blocks("yaml")[0])
    savers = {"chat": save_speller, "embedder": save_embedder, "reranker": save_classifier}
    for name, save in savers.items():
        (tmp_path / name).mkdir()
        save(tmp_path / name)
        config["models"][name]["path"] = str(tmp_path / name)
    (tmp_path / "rag.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    with ServerProcess("--config", tmp_path / "rag.yaml") as server:
        server.wait_ready()
        code = "\n".join(code_blocks("python")).replace("http://localhost:30000", server.url)
        (tmp_path / "rag.py").write_text(code)
        lines = run_app(server, "script", tmp_path / "rag.py")
    first, second = (int(line.split()[0]) for line in lines if line.endswith("tokens were cached"))
    assert first == 0 < second
