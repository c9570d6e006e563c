"""Serving with only the packages of the cpu-slim image, which has no torch.

`make test-python3.13` runs this file too, with its own environment in SLIM_PYTHON.
"""

import os
import re
import subprocess
import tomllib
import venv
from importlib.metadata import distribution, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.collector import Collector
from tests.support.manifests import ROOT
from tests.support.process import ServerProcess, wait_for


@pytest.fixture(scope="module")
def packages():
    """Return the names that the Dockerfile's own sed script leaves in requirements.txt."""
    (script,) = re.findall(r"sed -i '(.+?)'", (ROOT / "docker/Dockerfile").read_text())
    pins = subprocess.check_output(["sed", script, ROOT / "requirements.txt"], text=True)
    return set(re.findall(r"^(\S+)==", pins, re.MULTILINE))


@pytest.fixture(scope="module")
def python(packages, tmp_path_factory):
    """Return the Python of an environment that links to those packages and has no others."""
    if "SLIM_PYTHON" in os.environ:
        return Path(os.environ["SLIM_PYTHON"]).absolute()
    folder = tmp_path_factory.mktemp("slim")
    venv.create(folder, symlinks=True)
    (site_packages,) = folder.glob("lib/*/site-packages")
    entries = {  # Several packages share a namespace, such as `opentelemetry`.
        entry: package.locate_file(entry)
        for package in map(distribution, packages)
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}
    }
    for entry, target in entries.items():
        (site_packages / entry).symlink_to(target)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def server(python, smollm2_folder):
    command, environment = [python, "-m", "launcher"], {"PYTHONPATH": str(ROOT)}
    with ServerProcess(smollm2_folder, command=command, env=environment) as server:
        yield server.wait_ready()
        assert "Traceback" not in server.log


def test_the_image_has_exactly_what_the_server_needs_apart_from_torch(packages):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    waiting, needed = list(project["dependencies"]), set()
    while waiting:
        requirement = Requirement(waiting.pop())
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if name not in {"torch", *needed} and (not marker or marker.evaluate({"extra": ""})):
            needed.add(name)
            waiting += requires(name) or []
    assert packages == needed


def test_the_environment_has_no_torch(python):
    result = subprocess.run([python, "-c", "import torch"], capture_output=True, check=False)
    assert b"No module named 'torch'" in result.stderr


def test_it_streams_from_a_bucket_and_sends_traces(python, bucket, tiny_folder):
    command, environment = [python, "-m", "launcher"], {"PYTHONPATH": str(ROOT)}
    with Collector() as collector:
        flags = bucket.upload(tiny_folder), "--otlp-traces-endpoint", collector.url
        environment["OTEL_BSP_SCHEDULE_DELAY"] = "50"
        with ServerProcess(*flags, command=command, env=environment) as server:
            assert len(server.wait_ready().generate("Hi", ignore_eos=True)["output_ids"]) == 8
            assert wait_for(lambda: collector.spans("download") and collector.spans("decode"))


def test_it_completes_a_prompt(server):
    assert "Paris" in server.generate("The capital of France is")["text"]


def test_it_samples_a_chat_under_a_grammar(server):
    messages = [{"role": "user", "content": "Is the sky blue?"}]
    body = {"messages": messages, "regex": "yes|no", "temperature": 0.8, "top_p": 0.9}
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    assert response.json()["choices"][0]["message"]["content"] in ("yes", "no")
