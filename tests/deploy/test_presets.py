from pathlib import Path

import pytest

from launcher.settings.device_defaults import apply_device_defaults
from launcher.settings.parse import parse
from launcher.wiring import rank_config
from launcher.worker import kv_pool
from server.platforms.device import DeviceOptions, open_device
from tests.simulator import Simulator
from tests.support import engine
from tests.support.manifests import CONFIGS, ROOT

SHAPES = ROOT / "docker" / "shapes"
PRESETS = {
    "laptop-cpu.yaml": ("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu", 1),
    "qwen3-8b.yaml": ("Qwen/Qwen3-8B", "cuda", 1),
    "qwen3-32b-tp2.yaml": ("Qwen/Qwen3-32B", "cuda", 2),
}


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_preset_loads(path):
    settings = parse(["--config", str(path)], {})
    assert (settings.model_path, settings.device, settings.tp_size) == PRESETS[path.name]


def test_the_image_compiles_kernels_for_every_gpu_preset():
    on_gpu = {Path(name).stem for name, (_, device, _) in PRESETS.items() if device == "cuda"}
    assert {folder.name for folder in SHAPES.iterdir()} == on_gpu


@pytest.mark.parametrize(
    ("preset", "billions", "gibibytes", "least_context"),
    [
        ("qwen3-8b", 8.2, 21.9, 16384),  # what CUDA can use of an L4
        ("qwen3-8b", 8.2, 79, 40960),
        ("qwen3-32b-tp2", 32.8, 79, 32768),
    ],
)
def test_preset_fits_its_gpu(preset, billions, gibibytes, least_context):
    settings = apply_device_defaults(parse(["--config", str(CONFIGS / f"{preset}.yaml")], {}))
    plan = engine.plan_for(
        SHAPES / preset, load_format="dummy", dtype="bfloat16", tp_size=settings.tp_size
    )
    config, weights = rank_config(settings, 0, 0), sum(each.nbytes for each in plan.ranks[0])
    assert round(weights * settings.tp_size / 2e9, 1) == billions  # the published parameter count
    with Simulator(memory=int(gibibytes * 2**30)) as gpu:
        gpu.used = 600 << 20  # CUDA's context and libraries
        device = open_device("cuda", DeviceOptions("torch_native"))
        tokens = kv_pool.size_pool(plan, config, weights, device)
    assert kv_pool.fit_context(plan, config, tokens) >= least_context
