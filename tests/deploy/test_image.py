import json
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from fnmatch import fnmatch

from server.platforms.cuda.kernel_cache import Binary, KernelCache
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


def test_a_rank_finds_the_kernels_that_the_build_compiles(tmp_path, monkeypatch):
    (prefix,) = re.findall(r"python3 -m venv (\S+)", DOCKERFILE.read_text())
    (cache_dir,) = re.findall(r"--cache-dir (/\S+)", DOCKERFILE.read_text())
    binary = Binary("norm", b"cubin", 128, 0)
    KernelCache(f"{tmp_path}{cache_dir}/triton", 90).put("key", binary)
    monkeypatch.setattr(sys, "prefix", f"{tmp_path}{prefix}")
    assert KernelCache(None, 90).get("key") == binary


def test_the_image_keeps_what_torch_and_the_compiler_load():
    """Nothing links to most of these, so the import in the image's build would not miss them."""
    lines = (ROOT / "docker" / "unused-files.txt").read_text().splitlines()
    patterns = [line for line in lines if line and not line.startswith("#")]
    assert all(re.fullmatch(r"(nvidia|torch|triton)(/[\w*][\w.*-]*)+", p) for p in patterns)
    for path in (
        "nvidia/cu13/lib/libnvJitLink.so.13",  # cuSPARSE links to it
        "nvidia/cu13/lib/libnvrtc-builtins.so.13.0",  # NVRTC opens it
        "nvidia/cudnn/lib/libcudnn_graph.so.9",  # cudnnGetVersion opens it
        "triton/backends/nvidia/bin/ptxas",
        "triton/backends/nvidia/lib/libdevice.10.bc",
    ):
        assert not [p for p in patterns if fnmatch(path, p) or fnmatch(path, f"{p}/*")], path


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
