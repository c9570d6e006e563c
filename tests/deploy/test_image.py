import re
import shutil
import subprocess
import sysconfig

from tests.deploy.manifests import PRESETS_IN_IMAGE, ROOT, container_of, find, pod_of

DOCKERFILE = ROOT / "docker" / "Dockerfile"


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
    (version,) = re.findall(r"^ARG TORCH_VERSION=(.+)$", DOCKERFILE.read_text(), re.MULTILINE)
    assert f"torch=={version}" in (ROOT / "requirements.txt").read_text().splitlines()
