"""Renders the chart with helm, as a release named `qwen`."""

import functools
import json
import os
import subprocess

import pytest
import yaml

from charts.render import CHART, HELM

NEEDS_HELM = pytest.mark.skipif(
    not HELM and "CI" not in os.environ, reason="needs helm: make .tools/helm"
)


@functools.cache
def helm_template(values, *options):
    command = [HELM, "template", "qwen", CHART, "--values", "-", *options]
    return subprocess.run(command, input=values, capture_output=True, text=True, check=False)


def example(name):
    return yaml.safe_load((CHART / "examples" / f"{name}.yaml").read_text())


def all_rendered(values, *options):
    result = helm_template(json.dumps(values), *options)
    assert result.returncode == 0, result.stderr
    return list(yaml.safe_load_all(result.stdout))


def rendered(values, *options):
    """Return the resources by their kind. If two have the same kind, return the last one."""
    return {resource["kind"]: resource for resource in all_rendered(values, *options)}
