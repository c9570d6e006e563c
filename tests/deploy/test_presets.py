import json

import pytest

from launcher.settings.device_defaults import apply_device_defaults
from launcher.settings.parse import parse
from launcher.wiring import rank_config
from launcher.worker import kv_pool
from server.platforms.device import DeviceOptions, open_device
from tests.simulator import Simulator
from tests.support import engine
from tests.support.manifests import CONFIGS

PRESETS = {
    "laptop-cpu.yaml": ("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu", 1),
    "qwen3-8b.yaml": ("Qwen/Qwen3-8B", "cuda", 1),
    "qwen3-32b-tp2.yaml": ("Qwen/Qwen3-32B", "cuda", 2),
}


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_preset_loads(path):
    settings = parse(["--config", str(path)], {})
    assert (settings.model_path, settings.device, settings.tp_size) == PRESETS[path.name]


@pytest.mark.parametrize(
    ("preset", "shape", "gibibytes", "least_context"),
    [
        ("qwen3-8b.yaml", (4096, 36, 32, 12288), 21.9, 16384),  # what CUDA can use of an L4
        ("qwen3-8b.yaml", (4096, 36, 32, 12288), 79, 40960),
        ("qwen3-32b-tp2.yaml", (5120, 64, 64, 25600), 79, 32768),
    ],
)
def test_preset_fits_its_gpu(tmp_path, preset, shape, gibibytes, least_context):
    keys = "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"
    model = dict(zip(keys, shape, strict=True), model_type="qwen3", vocab_size=151936, head_dim=128)
    model |= {"num_key_value_heads": 8, "max_position_embeddings": 40960}
    (tmp_path / "config.json").write_text(
        json.dumps(model | {"architectures": ["Qwen3ForCausalLM"]})
    )
    settings = apply_device_defaults(parse(["--config", str(CONFIGS / preset)], {}))
    plan = engine.plan_for(
        tmp_path, load_format="dummy", dtype="bfloat16", tp_size=settings.tp_size
    )
    config, weights = rank_config(settings, 0, 0), sum(each.nbytes for each in plan.ranks[0])
    with Simulator(memory=int(gibibytes * 2**30)) as gpu:
        gpu.used = 600 << 20  # CUDA's context and libraries
        device = open_device("cuda", DeviceOptions("torch_native"))
        tokens = kv_pool.size_pool(plan, config, weights, device)
    assert kv_pool.fit_context(plan, config, tokens) >= least_context
