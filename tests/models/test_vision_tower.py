"""The vision tower against transformers', on each device, however its work is sliced."""

from functools import cache
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from msgspec.structs import replace

from launcher.checkpoint.configs.config import read_config
from launcher.loading.compile_only import find_kernels
from server.core.protocol import Pixels
from server.layers.quantization.method import QuantMethod
from server.layers.weights import Weights
from server.models.vision import VisionTower, encoder_bytes, vision_parameters
from server.platforms.cpu.device import CpuDevice
from server.platforms.cpu.library import Library, usable_instruction_sets
from server.platforms.device import DeviceOptions, open_device
from tests.simulator import CUDA, Simulator
from tests.support import engine
from tests.support.buffers import to_tensors
from tests.support.devices import device_with
from tests.support.int4 import Scheme, to_int4
from tests.support.vision import TOKEN_PIXELS, save_vision_model, tiny_vision_model

pytestmark = pytest.mark.usefixtures("inference_mode")
BUILDS = usable_instruction_sets()
SCALE, OFFSET = (0.008, 0.006, 0.005), (-1.0, -0.7, -0.4)


@cache
def reference(family="qwen3_vl"):
    """Return our config of a model, and transformers' tower."""
    model = tiny_vision_model(family)
    with TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        return read_config(Path(folder, "config.json"), {}).model, model.model.visual


def build(device, dtype="float32", family="qwen3_vl", poisoned=None):
    config, visual = reference(family)
    stored = {f"visual.{name}": tensor for name, tensor in visual.state_dict().items()}
    tensors = {}
    for spec in vision_parameters(config):
        (part,) = spec.parts
        values = stored.pop(part.name).clone()
        assert values.shape == part.shape
        if part.name == poisoned:
            values.view(-1)[-1] = torch.nan
        host = device.ops.wrap(bytearray(values.numpy().tobytes()), "float32", part.shape)
        tensors[spec.name] = [device.zeros(part.shape, dtype).copy_(host)]
    assert not stored
    return VisionTower(config, Weights(tensors, {}, QuantMethod(), device, device.kernels(dtype)))


def image(rows, columns):
    shape = rows * TOKEN_PIXELS, columns * TOKEN_PIXELS, 3
    rgb = torch.randint(256, shape, dtype=torch.uint8, generator=torch.manual_seed(rows))
    return Pixels(
        height=shape[0], width=shape[1], rgb=rgb.numpy().tobytes(), scale=SCALE, offset=OFFSET
    )


def expected_features(pixels, visual=None):
    from transformers import Qwen2VLImageProcessor

    rgb = torch.frombuffer(bytearray(pixels.rgb), dtype=torch.uint8)
    values = rgb.view(pixels.height, -1, 3) * torch.tensor(SCALE) + torch.tensor(OFFSET)
    steps = dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_convert_rgb"), False)
    inputs = Qwen2VLImageProcessor(patch_size=TOKEN_PIXELS // 2, **steps)(
        [values.permute(2, 0, 1)], return_tensors="pt", input_data_format="channels_first"
    )
    output = (visual or reference()[1])(inputs["pixel_values"], inputs["image_grid_thw"])
    return torch.cat([output.pooler_output, *getattr(output, "deepstack_features", ())], 1)


def encode(tower, pixels, flops=inf):
    """Return the features and the number of slices."""
    encoding, slices = tower.encode(pixels, flops), 1
    while True:
        try:
            next(encoding)
        except StopIteration as stop:
            return to_tensors(stop.value), slices
        slices += 1


def assert_close(features, expected, dtype):
    assert features.shape == expected.shape
    error = (features.float() - expected).abs().max() / expected.std()
    assert error < {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.1}[dtype]


@pytest.mark.parametrize("kernels", [*BUILDS, "unbuilt"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_features_equal_transformers(kernels, dtype):
    tower = build(device_with(kernels), dtype)
    for pixels in (image(1, 1), image(1, 3), image(7, 5), image(9, 13)):
        features, _ = encode(tower, pixels)
        assert features.dtype == torch.float32
        assert_close(features, expected_features(pixels), dtype)


def test_a_tower_without_deepstack():
    pixels, tower = image(3, 4), build(device_with(BUILDS[-1]), family="qwen3_5")
    expected = expected_features(pixels, reference("qwen3_5")[1])
    assert_close(encode(tower, pixels)[0], expected, "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_on_the_simulated_gpu(dtype):
    expected = expected_features(pixels := image(3, 5))
    with Simulator() as gpu:
        tower = build(open_device("cuda", DeviceOptions("triton")), dtype)
        features, slices = encode(tower, pixels, 2e5)
        assert features.dtype == getattr(torch, dtype) and slices > 3
        assert tower.check() and not gpu.variants
        assert_close(features.cpu(), expected, dtype)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """Return a model in which only the tower has 4-bit weights, and the tower they stand for."""
    model = tiny_vision_model(hidden_size=32, intermediate_size=48)
    folder = save_vision_model(model, tmp_path_factory.mktemp("quantized"))
    layers = ("qkv.weight", "attn.proj.weight", "fc1.weight", "fc2.weight")
    model.load_state_dict(to_int4(folder, Scheme("awq", 16), suffixes=layers))
    return folder, model.model.visual


def load_tower(plan, **config):
    loaded = engine.load(plan, **config)
    loaded.commit_tower(plan.tower, 1, engine.ignore_progress)
    loaded.tower.verify()
    return loaded.vision_tower


def test_a_quantized_tower_stays_packed(quantized):
    (folder, visual), pixels = quantized, image(5, 7)
    tower = load_tower(engine.plan_for(folder))
    assert "Packed" in type(tower.blocks[0].qkv.weight).__name__
    features, _ = encode(tower, pixels)
    assert_close(features, expected_features(pixels, visual), "float32")
    assert torch.equal(features, encode(tower, pixels, 1)[0])


def test_no_image_loads_a_variant_of_a_quantized_towers_kernels(quantized):
    (folder, visual), config = quantized, CUDA | {"cuda_graph_max_bs": 0}
    plan = engine.plan_for(folder, dtype="float16")
    offline = find_kernels(plan, replace(engine.CONFIG, **config), None, 90).variants
    images = [image(1, 1), image(1, 5), image(3, 7), image(9, 9), image(17, 16)]
    expected = [expected_features(pixels, visual) for pixels in images]
    with Simulator() as gpu:
        tower = load_tower(plan, **config)
        assert gpu.variants == set(offline)
        for pixels, features in zip(images, expected, strict=True):
            assert_close(encode(tower, pixels)[0].cpu(), features, "float16")
        assert gpu.variants == set(offline)


@pytest.mark.parametrize("kernels", BUILDS)
def test_the_bits_depend_on_neither_slices_nor_threads(kernels):
    results = [
        encode(build(device, "bfloat16"), image(5, 5), flops)[0]
        for threads, flops in ((1, inf), (3, 1), (2, 5e5))
        for device in [CpuDevice(DeviceOptions("native"), Library(kernels), threads)]
    ]
    assert all(torch.equal(features, results[0]) for features in results)


def test_slices_take_about_the_flops_that_were_asked_for():
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    # One block's attention alone takes several slices.
    encoding, counts = build(device_with("unbuilt")).encode(image(7, 8), flops := 2e6), []
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        counts += [counter.get_total_flops() for _ in encoding]
    counts = torch.tensor([0, *counts, counter.get_total_flops()]).diff()
    assert counts.max() <= flops and counts.float().mean() > flops / 2


def test_images_that_take_turns_do_not_disturb_each_other():
    tower, images = build(device_with(BUILDS[-1])), (image(3, 4), image(4, 3))
    alone = [encode(tower, pixels)[0] for pixels in images]
    kept = [features.clone() for features in alone]
    encoding = tower.encode(images[0], 1e5)
    with pytest.raises(StopIteration) as stop:
        while True:
            next(encoding)
            encode(tower, images[1])
    assert torch.equal(to_tensors(stop.value.value), kept[0])
    assert all(map(torch.equal, alone, kept))


def test_a_larger_image_leaves_no_more_scratch_memory():
    def blocks_kept(pixels):
        encode(build(device := device_with(BUILDS[-1])), pixels)
        return sum(size * len(free) for size, free in device._stream._scratch._free.items())

    assert blocks_kept(image(24, 32)) <= blocks_kept(image(8, 12))


def test_encoder_bytes_bounds_what_the_gpu_allocates():
    with Simulator() as gpu:
        tower = build(open_device("cuda", DeviceOptions("triton")), "bfloat16")
        before = gpu.peak = gpu.used
        encode(tower, image(6, 6))
        used = gpu.peak - before
    assert used <= encoder_bytes(reference()[0], 36, "bfloat16") < 4 * used


@pytest.mark.parametrize("kernels", [BUILDS[0], BUILDS[-1], "unbuilt"])
@pytest.mark.parametrize(
    "poisoned",
    [
        None,
        "visual.patch_embed.proj.weight",
        "visual.blocks.1.attn.qkv.weight",
        "visual.blocks.2.mlp.linear_fc1.bias",
        "visual.deepstack_merger_list.1.norm.bias",
    ],
)
def test_the_check_finds_a_nan(kernels, poisoned):
    assert build(device_with(kernels), "bfloat16", poisoned=poisoned).check() == (not poisoned)


def test_a_head_size_past_the_kernels_limit_is_refused(tmp_path):
    from transformers import Qwen3VLConfig

    tower = {"hidden_size": 520, "num_heads": 2, "out_hidden_size": 4096}
    Qwen3VLConfig(vision_config=tower).save_pretrained(tmp_path)
    assert "more than 256 dimensions" in read_config(tmp_path / "config.json", {}).tower_error
