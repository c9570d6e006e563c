"""The vision tower of Qwen3-VL and Qwen3.5, which turns an image into inputs for the decoder.

Patches are ordered by token, and row by row within a token. Only attention looks at other patches,
so the tower works on a range of tokens at a time, and the engine can run steps in between.
"""

from collections.abc import Generator, Iterator
from math import inf, prod

from server.core.buffer import ITEMSIZE, Buffer, dtype_name
from server.core.config import ModelConfig, VisionConfig
from server.core.protocol import Pixels
from server.core.vision_kernels import MAX_PATCHES, ImageKernels, LayerNorm
from server.layers.linear import Linear, UnquantizedWeight
from server.layers.parameters import ParameterSpec, Part, linear_spec
from server.layers.weights import Weights

PREFIX = "visual."
_EPS = 1e-6
_CHANNELS = 3


def vision_parameters(config: ModelConfig) -> Iterator[ParameterSpec]:
    """Yield the tower's parameters, which are the same on every rank."""
    vision = _vision_config(config)
    size, inner = vision.hidden_size, vision.intermediate_size
    merged, side = size * vision.merge_size**2, vision.patch_size
    specs = [
        _plain("patch_embed.proj.weight", size, _CHANNELS, vision.temporal_patch_size, side, side),
        _plain("patch_embed.proj.bias", size),
        _plain("pos_embed.weight", vision.num_positions, size),
    ]
    for index in range(vision.depth):
        block = f"blocks.{index}"
        specs += _norm_specs(f"{block}.norm1", size)
        specs += _linear_specs(f"{block}.attn.qkv", 3 * size, size)
        specs += _linear_specs(f"{block}.attn.proj", size, size)
        specs += _norm_specs(f"{block}.norm2", size)
        specs += _linear_specs(f"{block}.mlp.linear_fc1", inner, size)
        specs += _linear_specs(f"{block}.mlp.linear_fc2", size, inner)
    for index, merger in enumerate(_merger_names(vision)):
        # A deepstack merger normalizes a whole token, and the main one each of its patches.
        specs += _norm_specs(f"{merger}.norm", merged if index else size)
        specs += _linear_specs(f"{merger}.linear_fc1", merged, merged)
        specs += _linear_specs(f"{merger}.linear_fc2", config.hidden_size, merged)
    return (spec.under(PREFIX) for spec in specs)


def encoder_bytes(config: ModelConfig, tokens: int, dtype: str) -> int:
    """Bound the memory that encoding an image takes, if the activations have this dtype."""
    vision = _vision_config(config)
    size, patches = vision.hidden_size, tokens * vision.merge_size**2
    features = tokens * len(_merger_names(vision)) * config.hidden_size
    whole_image = (4 * patches * size + features) * ITEMSIZE[dtype]  # the residual, Q, K and V
    pixels_and_angles = patches * (_CHANNELS * vision.patch_size**2 + 8 * size // vision.num_heads)
    patch_width = _CHANNELS * vision.temporal_patch_size * vision.patch_size**2
    widest = max(2 * vision.intermediate_size + 4 * size, 12 * size, 2 * patch_width)
    return whole_image + pixels_and_angles + min(patches, MAX_PATCHES) * widest * 4


class _Block:
    def __init__(self, weights: Weights) -> None:
        self.attention_norm = _layer_norm(weights, "norm1")
        self.qkv, self.output = weights.linear("attn.qkv"), weights.linear("attn.proj")
        self.mlp_norm = _layer_norm(weights, "norm2")
        self.up, self.down = weights.linear("mlp.linear_fc1"), weights.linear("mlp.linear_fc2")
        self._kernels = weights.kernels

    def project(self, image: ImageKernels, residual: Buffer, patches: slice) -> None:
        x = image.layer_norm(residual[patches], self.attention_norm)
        image.store_qkv(self.qkv(x), patches)

    def finish(self, image: ImageKernels, residual: Buffer, patches: slice) -> None:
        """Run attention and the MLP. `project` must have run for every patch of the image."""
        self._kernels.add(residual[patches], self.output(image.attend(patches)))
        x = self.up(image.layer_norm(residual[patches], self.mlp_norm))
        self._kernels.add(residual[patches], self.down(image.gelu(x, tanh=True)))


class _Merger:
    """An MLP that makes one token's features from its patches."""

    def __init__(self, weights: Weights) -> None:
        self.norm = _layer_norm(weights, "norm")
        self.up, self.down = weights.linear("linear_fc1"), weights.linear("linear_fc2")

    def __call__(self, image: ImageKernels, patches: Buffer, out: Buffer) -> None:
        size, width = prod(patches.shape), len(self.norm.weight)
        x = image.layer_norm(patches.view((size // width, width)), self.norm)
        x = self.up(x.view((len(out), size // len(out))))
        out.copy_(self.down(image.gelu(x, tanh=False)))


class VisionTower:
    """Holds references to the weights and no other state, so several images can be under way."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = vision = _vision_config(config)
        weights = weights._replace(lora=None).under(PREFIX)
        # The convolution's stride equals its size, so it is a linear layer on each patch.
        (filters,) = weights.blocks("patch_embed.proj.weight")
        self._patch_width = prod(filters.shape[1:])
        matrix = filters.view((vision.hidden_size, self._patch_width))
        self.patch_embed = Linear(
            UnquantizedWeight([matrix], weights.kernels), weights.find("patch_embed.proj.bias")
        )
        (self.position_table,) = weights.blocks("pos_embed.weight")
        self.blocks = [_Block(weights.under(f"blocks.{index}.")) for index in range(vision.depth)]
        self.mergers = [_Merger(weights.under(f"{name}.")) for name in _merger_names(vision)]
        self._output_size, self._device = config.hidden_size, weights.device
        self._kernels = weights.kernels

    def encode(self, pixels: Pixels, flops: float) -> Generator[None, None, Buffer]:
        """Encode an image in slices of at most `flops`, or of one token's work, and yield between.

        The result has a row for each token: its main features, and then those for deepstack.
        """
        image = self._kernels.vision(self.config, pixels, self.position_table)
        tokens = pixels.height * pixels.width // self.config.token_pixels**2
        features = image.empty(tokens, len(self.mergers) * self._output_size)
        spent = 0
        for cost in self._run(image, features, flops):
            if spent and spent + cost > flops:
                yield
                spent = 0
            spent += cost
        return features

    def check(self) -> bool:
        """Encode an image of one token, and return True if its features are finite."""
        side = self.config.token_pixels
        rgb = bytes(index % 251 for index in range(side * side * _CHANNELS))
        pixels = Pixels(
            height=side, width=side, rgb=rgb, scale=(2 / 255,) * 3, offset=(-1.0, -1.0, -1.0)
        )
        image = self._kernels.vision(self.config, pixels, self.position_table)
        features = image.empty(1, len(self.mergers) * self._output_size)
        for _ in self._run(image, features, inf):
            pass
        return self._device.ops.is_finite(features)

    def warm_up(self) -> None:
        """Launch every variant of the quantized layers' kernels, for `Device.load_kernels`."""
        size, inner = self.config.hidden_size, self.config.intermediate_size
        merged = size * self.config.merge_size**2
        layers = [(layer, merged) for merger in self.mergers for layer in (merger.up, merger.down)]
        for block in self.blocks:
            layers += (block.qkv, size), (block.output, size), (block.up, size), (block.down, inner)
        dtype = dtype_name(self.position_table)
        for layer, width in layers:
            if not isinstance(layer.weight, UnquantizedWeight):
                for rows in (0, *self._device.row_ranges):
                    layer(self._device.zeros((rows + 1, width), dtype))

    def _run(self, image: ImageKernels, features: Buffer, flops: float) -> Iterator[int]:
        """Fill `features`. Before each piece of work, yield its floating-point operations."""
        config, tokens, output_size = self.config, len(features), self._output_size
        size, per_token = config.hidden_size, config.merge_size**2
        count = tokens * per_token
        residual = image.empty(count, size)
        ranges = _Ranges(tokens, per_token, flops, image.max_patches)
        for cost, patches in ranges.split(2 * size * self._patch_width):
            yield cost
            residual[patches].copy_(self.patch_embed(image.patches(patches)))
            image.add_positions(residual[patches], patches)
        merged_after = (config.depth - 1, *config.deepstack_blocks)
        for index, block in enumerate(self.blocks):
            for cost, patches in ranges.split(6 * size * size):
                yield cost
                block.project(image, residual, patches)
            patch_flops = 2 * size * (2 * count + size + 2 * config.intermediate_size)
            for cost, patches in ranges.split(patch_flops):
                yield cost
                block.finish(image, residual, patches)
            for column, merger in enumerate(self.mergers):
                if merged_after[column] != index:
                    continue
                out = features[:, column * output_size : (column + 1) * output_size]
                for cost, patches in ranges.split(2 * size * (per_token * size + output_size)):
                    yield cost
                    rows = slice(patches.start // per_token, patches.stop // per_token)
                    merger(image, residual[patches], out[rows])


class _Ranges:
    """Splits an image's patches into nearly equal ranges of whole tokens."""

    def __init__(self, tokens: int, per_token: int, flops: float, max_patches: int) -> None:
        self._tokens, self._per_token = tokens, per_token
        self._flops, self._max_patches = flops, max_patches

    def split(self, patch_flops: int) -> Iterator[tuple[int, slice]]:
        """Yield the cost and the patches of each range, given the cost of one patch."""
        most = max(1, int(min(self._flops / patch_flops, self._max_patches)) // self._per_token)
        count = -(-self._tokens // most)
        for index in range(count):
            start, stop = (self._tokens * i // count * self._per_token for i in (index, index + 1))
            yield (stop - start) * patch_flops, slice(start, stop)


def _vision_config(config: ModelConfig) -> VisionConfig:
    assert config.vision is not None
    return config.vision


def _merger_names(vision: VisionConfig) -> list[str]:
    deepstack = range(len(vision.deepstack_blocks))
    return ["merger", *(f"deepstack_merger_list.{index}" for index in deepstack)]


def _plain(name: str, *shape: int) -> ParameterSpec:
    """Declare a tensor that is never quantized."""
    return ParameterSpec(name, "vector", (Part(name, shape),))


def _norm_specs(name: str, size: int) -> list[ParameterSpec]:
    return [_plain(f"{name}.weight", size), _plain(f"{name}.bias", size)]


def _linear_specs(name: str, height: int, width: int) -> Iterator[ParameterSpec]:
    return linear_spec(name, Part(name, (height, width)), bias=True)


def _layer_norm(weights: Weights, name: str) -> LayerNorm:
    return LayerNorm(weights.blocks(f"{name}.weight")[0], weights.blocks(f"{name}.bias")[0], _EPS)
