"""Writes the chart's table of flags, and the manifests in configs/kubernetes: `make manifests`."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from charts.flag_table import flag_table

ROOT = Path(__file__).parents[1]
CHART = ROOT / "charts" / "launch-server"
MANIFESTS = ROOT / "configs" / "kubernetes"
FLAG_TABLE = CHART / "files" / "flags.json"
HELM = shutil.which("helm", path=f"{ROOT}/.tools/helm/bin{os.pathsep}{os.environ['PATH']}")

VOLUME = "launch-server --values examples/volume.yaml"
# For each manifest file, helm's arguments and the templates that go into the file.
FILES = {
    "volumes.yaml": (VOLUME, ["volumes"]),
    "download-job.yaml": (VOLUME, ["download-job"]),
    "deployment.yaml": (VOLUME, ["deployment"]),
    "service.yaml": (VOLUME, ["service"]),
    "disruption-budget.yaml": (VOLUME, ["disruption-budget"]),
    "scaling/queue-length.yaml": (
        f"{VOLUME} --set autoscaling.mode=queue-length",
        ["queue-length"],
    ),
    "scaling/to-zero.yaml": (
        f"{VOLUME} --namespace default --set autoscaling.mode=to-zero",
        ["to-zero"],
    ),
    "from-bucket.yaml": (
        "launch-server-bucket --values examples/bucket.yaml",
        ["service-account", "deployment", "service"],
    ),
    "nodes/leader-worker-set.yaml": (
        "launch-server-nodes --values examples/several-nodes.yaml",
        ["network-policy", "leader-worker-set", "service"],
    ),
}


def render(arguments, templates):
    release, *options = arguments.split()
    options += [f"--show-only=templates/{template}.yaml" for template in templates]
    text = subprocess.check_output([HELM, "template", release, ".", *options], cwd=CHART, text=True)
    text = re.sub(r"\n*---\n# Source: .*\n", "\n---\n", text).removeprefix("\n---\n").rstrip()
    return f"# From charts/launch-server, by `make manifests`: {arguments}\n{text}\n"


if __name__ == "__main__":
    FLAG_TABLE.write_text(flag_table(MANIFESTS.parent))
    for name, source in FILES.items():
        (MANIFESTS / name).parent.mkdir(exist_ok=True)
        (MANIFESTS / name).write_text(render(*source))
