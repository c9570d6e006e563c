"""`ImageKernels` for the CPU, implemented by `csrc/vision.c` and `csrc/vision_attention.c`."""

from array import array
from math import cos, isqrt, sin

from server.core.buffer import Buffer
from server.core.config import VisionConfig
from server.core.protocol import Pixels
from server.core.vision_kernels import LayerNorm
from server.platforms.cpu import memory
from server.platforms.cpu.buffer import HostBuffer, HostOps, address_of, dtype_code
from server.platforms.cpu.stream import Stream

_PADDING = 8  # PADDING in vision_attention.c


class NativeImageKernels:
    """Buffers that grow with the image have their own pages, which go back to the system."""

    # A multiple of the tiles of both matmul and attention. A longer range is no faster, and the
    # scratch pool would keep its memory.
    max_patches = 384

    def __init__(
        self,
        stream: Stream,
        matmul_dtype: str,
        config: VisionConfig,
        pixels: Pixels,
        position_table: Buffer,
    ) -> None:
        assert len(pixels.rgb) == pixels.height * pixels.width * 3
        self._stream, self._dtype = stream, matmul_dtype
        self._config, self._pixels, self._table = config, pixels, position_table
        rows, columns = pixels.height // config.patch_size, pixels.width // config.patch_size
        self._grid = rows, columns, config.merge_size  # struct grid
        heads, head_dim = config.num_heads, config.hidden_size // config.num_heads
        shape = 3, heads, _padded(rows * columns), _padded(head_dim)
        qkv = memory.zeros(HostOps(), shape, matmul_dtype)
        self._qkv = qkv, dtype_code(qkv), heads, head_dim, rows * columns  # struct image_qkv
        self._cos_sin = _rope_table(max(rows, columns), head_dim // 4, config.rope_theta)

    def empty(self, rows: int, width: int) -> Buffer:
        return memory.zeros(HostOps(), (rows, width), "float32")

    def patches(self, patches: slice) -> Buffer:
        pixels, rows = self._pixels, patches.stop - patches.start
        side, frames = self._config.patch_size, self._config.temporal_patch_size
        out = self._stream.empty(rows, 3 * frames * side * side)
        source = address_of(pixels.rgb), *map(float, pixels.scale + pixels.offset)
        self._stream.launch("patches", rows, out, *source, side, frames, *self._grid, patches.start)
        return out

    def add_positions(self, residual: Buffer, patches: slice) -> None:
        rows, width = residual.shape
        table = self._table, dtype_code(self._table), isqrt(len(self._table))
        self._stream.launch(
            "add_positions", rows, residual, width, *table, *self._grid, patches.start
        )

    def layer_norm(self, x: Buffer, norm: LayerNorm) -> Buffer:
        rows, width = x.shape
        out = self._stream.empty(rows, width, dtype=self._dtype)
        affine = norm.weight, norm.bias, dtype_code(norm.weight), norm.eps
        self._stream.launch("layer_norm", rows, out, dtype_code(out), x, width, *affine)
        return out

    def gelu(self, x: Buffer, *, tanh: bool) -> Buffer:
        rows, width = x.shape
        out = self._stream.empty(rows, width, dtype=self._dtype)
        self._stream.launch("gelu", rows, out, dtype_code(out), x, width, tanh)
        return out

    def store_qkv(self, qkv: Buffer, patches: slice) -> None:
        position = self._cos_sin, *self._grid, patches.start
        self._stream.launch("store_image_qkv", len(qkv), *self._qkv, qkv, *position)

    def attend(self, patches: slice) -> Buffer:
        rows = patches.stop - patches.start
        out = self._stream.empty(rows, self._config.hidden_size, dtype=self._dtype)
        self._stream.launch("image_attention", rows, *self._qkv, out, patches.start)
        return out


def _padded(size: int) -> int:
    return size + -size % _PADDING


def _rope_table(positions: int, pairs: int, theta: float) -> Buffer:
    """Return the cosines and then the sines of each position's angles."""
    frequencies, table = [theta ** (-pair / pairs) for pair in range(pairs)], array("f")
    for position in range(positions):
        angles = [position * frequency for frequency in frequencies]
        table.extend([*map(cos, angles), *map(sin, angles)])
    return HostBuffer.from_array(table)
