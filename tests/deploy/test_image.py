import json
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

from tests.support.manifests import PRESETS_IN_IMAGE, ROOT, container_of, find, pod_of

DOCKERFILE = ROOT / "docker" / "Dockerfile"
(TORCH,) = re.findall(r"^ARG TORCH_VERSION=(.+)$", DOCKERFILE.read_text(), re.MULTILINE)


def test_hadolint_finds_nothing():
    hadolint = shutil.which("hadolint", path=sysconfig.get_path("scripts"))
    result = subprocess.run([hadolint, DOCKERFILE], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_image_has_what_the_deployment_expects():
    deployment = find("Deployment")
    user, container = pod_of(deployment)["securityContext"], container_of(deployment)
    assert {
        f"COPY configs/*.yaml {PRESETS_IN_IMAGE}/",
        f"USER {user['runAsUser']}:{user['runAsGroup']}",
        f"EXPOSE {container['ports'][0]['containerPort']}",
        f'ENTRYPOINT ["{container["command"][0]}"]',
    } <= set(DOCKERFILE.read_text().splitlines())


def test_the_image_installs_the_pinned_torch():
    assert f"torch=={TORCH}" in (ROOT / "requirements.txt").read_text().splitlines()


def test_the_cuda_image_passes_over_the_cpus_wheel(tmp_path):
    for version in (TORCH, f"{TORCH}+cpu"):
        with zipfile.ZipFile(tmp_path / f"torch-{version}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
            wheel.writestr(f"torch-{version}.dist-info/METADATA", metadata)
            wheel.writestr(f"torch-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    (pin,) = re.findall(r'"(torch=.+)"', DOCKERFILE.read_text())
    pin = pin.replace("${TORCH_VERSION}", TORCH).replace("${TORCH_BUILD}", "")
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--no-deps"]
    options = ["--no-index", "--find-links", tmp_path, "--quiet", "--report", "-"]
    report = subprocess.check_output([*pip, *options, f"torch=={TORCH}", pin])
    (chosen,) = json.loads(report)["install"]
    assert chosen["metadata"]["version"] == TORCH
