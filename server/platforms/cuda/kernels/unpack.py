"""Device functions that read 4-bit and 8-bit weights in their files' layouts, for `packed.py`.

`server/layers/quantization/packed.py` describes the layouts. A matrix is *regular* if it has no
act-order, 32 divides its height, and each tile of BLOCK_K inputs is whole and lies in one group.
NVFP4's groups are smaller than a tile, so there it must be made of whole groups. Its weights are
returned without their global scale, which leaves them exact in every 16-bit type.
`sizes` is a matrix's (height, width, groups, group_size, group_shift, skip, block_height), and
`group_shift` stands for a division by the size of a regular matrix's groups.
"""

import triton
import triton.language as tl


@triton.jit
def multiply(
    x_ptrs, has_row, values_ptr, scales_ptr, zeros_ptr, indices_ptr, sizes, first_n, start, stop,
    LAYOUT: tl.constexpr, ZERO_BIAS: tl.constexpr, REGULAR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Multiply the rows at `x_ptrs` by a tile of outputs, over the inputs `start` to `stop`."""
    if REGULAR and LAYOUT == "nvfp4":
        acc = _multiply_nvfp4(
            x_ptrs, has_row, values_ptr, scales_ptr, sizes, first_n, start, stop,
            BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
    elif REGULAR:
        acc = _multiply_regular(
            x_ptrs, has_row, values_ptr, scales_ptr, zeros_ptr, sizes, first_n, start, stop,
            LAYOUT, ZERO_BIAS, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
    else:
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for first in range(start, stop, BLOCK_K):
            k = (first + tl.arange(0, BLOCK_K))[None, :]
            x = tl.load(x_ptrs[:, None] + k, mask=has_row[:, None] & (k < sizes[1]), other=0.0)
            weights = dequantize_tile(
                values_ptr, scales_ptr, zeros_ptr, indices_ptr, sizes, first_n, first,
                LAYOUT, ZERO_BIAS, False, BLOCK_N, BLOCK_K,
            )  # fmt: skip
            acc = tl.dot(x, weights.to(x.dtype), acc, input_precision="ieee")
    return acc


@triton.jit
def _multiply_regular(
    x_ptrs, has_row, values_ptr, scales_ptr, zeros_ptr, sizes, first_n, start, stop,
    LAYOUT: tl.constexpr, ZERO_BIAS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute W xᵀ, because Hopper's tensor cores take only their left operand from registers.

    Nibbles are unpacked in the cheapest order, and the inputs or outputs are permuted to match.
    """
    height, width, groups, _, group_shift, skip, _ = sizes
    dtype: tl.constexpr = x_ptrs.dtype.element_ty
    n, k = first_n + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    # The strides are written so that the compiler sees their alignment.
    if LAYOUT == "awq":
        halves = first_n // 4 + tl.arange(0, BLOCK_N // 4)  # each 16-bit half holds four outputs
        n = (halves // 2 * 8 + halves % 2)[None, :] + 2 * tl.arange(0, 4)[:, None]
        stride, values_ptr = height // 32 * 8, values_ptr.to(tl.pointer_type(tl.uint16))
        w_ptrs = values_ptr + halves[:, None] + k[None, :] * stride
        has_output = (halves < stride)[:, None]
    else:
        has_output, words = (n < height)[:, None], tl.arange(0, BLOCK_K // 8)[None, :]
        if LAYOUT == "gptq":
            stride, w_ptrs = height, values_ptr + n[:, None] + words * height
        elif LAYOUT == "w4a16":
            stride, w_ptrs = 1, values_ptr + n[:, None] * (width // 32 * 4) + words
        elif values_ptr.dtype.element_ty == tl.uint8:
            w_ptrs = values_ptr.to(tl.pointer_type(tl.int32)) + n[:, None] * (width // 32 * 8)
            w_ptrs += tl.arange(0, BLOCK_K // 4)[None, :]
        else:
            w_ptrs = values_ptr + n[:, None] * width + k[None, :]
    # With few rows, scaling a tile's product takes fewer instructions than scaling its weights.
    SCALES_PRODUCT: tl.constexpr = BLOCK_M <= 32 or LAYOUT == "fp8" or LAYOUT == "int8"
    scale_n = tl.reshape(n, [BLOCK_N]) if SCALES_PRODUCT else n

    # Scales and zero points are loaded one tile ahead, since Triton does not pipeline small loads.
    group = (start + skip) >> group_shift
    scale = _load_scales(scales_ptr, group, scale_n, sizes, LAYOUT)
    zero_word = _load_zero_words(zeros_ptr, group, n, sizes, LAYOUT)
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for tile in range(start // BLOCK_K, stop // BLOCK_K):
        first = tile * BLOCK_K
        group = tl.minimum((first + BLOCK_K + skip) >> group_shift, groups - 1)
        next_scale = _load_scales(scales_ptr, group, scale_n, sizes, LAYOUT)
        next_zero_word = _load_zero_words(zeros_ptr, group, n, sizes, LAYOUT)
        x = tl.load(x_ptrs[:, None] + k[None, :] + first, mask=has_row[:, None], other=0.0)
        if values_ptr.dtype.element_ty == tl.uint8:
            bits = tl.load(w_ptrs + tile * (BLOCK_K // 4), mask=has_output)
            low, high = _decode_fp8_pairs(
                bits[:, None, :] << 8 - 8 * tl.arange(0, 2)[None, :, None]
            )
            w = tl.reshape(tl.join(low.to(dtype), high.to(dtype)), [BLOCK_N, BLOCK_K])
            x = _deinterleave(x, 2)
        elif LAYOUT == "fp8":
            w = _widen_fp8(tl.load(w_ptrs + first, mask=has_output)).to(dtype)
        elif LAYOUT == "int8":
            w = tl.load(w_ptrs + first, mask=has_output).to(tl.float32).to(dtype)
        else:
            shifts = 4 * tl.arange(0, 4)
            if LAYOUT == "awq":
                bits = tl.load(w_ptrs + first * stride, mask=has_output)
                even, odd = tl.split(tl.reshape(bits, [BLOCK_N // 4, BLOCK_K // 2, 2]))
                bits = (even.to(tl.int32) | odd.to(tl.int32) << 16)[None] >> shifts[:, None, None]
            else:
                bits = tl.load(w_ptrs + tile * (BLOCK_K // 8) * stride, mask=has_output)
                bits = bits[:, None, :] >> shifts[None, :, None]
                x = _deinterleave(x, 4)
            zero = _spread(_zero_points(zero_word, n, LAYOUT, ZERO_BIAS))
            w = _unpack_pairs(bits, zero, None if SCALES_PRODUCT else _spread(scale), dtype)
            w = tl.reshape(w, [BLOCK_N, BLOCK_K])
        if SCALES_PRODUCT:
            acc += tl.dot(w, tl.trans(x)) * scale.to(tl.float32)[:, None]
        else:
            acc = tl.dot(w, tl.trans(x), acc)
        scale, zero_word = next_scale, next_zero_word
    if LAYOUT == "awq":
        acc = tl.permute(tl.reshape(acc, [4, BLOCK_N // 8, 2, BLOCK_M]), 1, 0, 2, 3)
    return tl.trans(tl.reshape(acc, [BLOCK_N, BLOCK_M]))


@triton.jit
def _multiply_nvfp4(
    x_ptrs, has_row, values_ptr, scales_ptr, sizes, first_n, start, stop,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute W xᵀ like `_multiply_regular`, with each weight scaled by its group."""
    height, width = sizes[0], sizes[1]
    n, k = (first_n + tl.arange(0, BLOCK_N))[:, None], tl.arange(0, BLOCK_K)[None, :]
    w_ptrs = values_ptr + n * (width // 32 * 16) + tl.arange(0, BLOCK_K // 2)[None, :]
    scale_ptrs = scales_ptr + n * (width // 32 * 2) + tl.arange(0, BLOCK_K // 16)[None, :]
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for tile in range(start // BLOCK_K, stop // BLOCK_K):
        x = tl.load(x_ptrs[:, None] + k + tile * BLOCK_K, mask=has_row[:, None], other=0.0)
        pairs = tl.load(w_ptrs + tile * (BLOCK_K // 2), mask=n < height, other=0)
        scales = tl.load(scale_ptrs + tile * (BLOCK_K // 16), mask=n < height, other=0.0)
        w = tl.join(_widen_e2m1(pairs), _widen_e2m1(pairs >> 4))
        w = tl.reshape(w, [BLOCK_N, BLOCK_K // 16, 16]) * _widen_fp8(scales)[:, :, None]
        acc = tl.dot(tl.reshape(w, [BLOCK_N, BLOCK_K]).to(x.dtype), tl.trans(x), acc)
    return tl.trans(acc)


@triton.jit
def _widen_e2m1(codes):
    """Convert the low four bits of each byte to float32, through float16's larger bias."""
    codes = codes.to(tl.uint16)
    bits = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def _deinterleave(x, STEP: tl.constexpr):
    """Reorder the columns as 0, STEP, 2 STEP, ..., 1, STEP + 1, ..."""
    columns = tl.reshape(x, [x.shape[0], x.shape[1] // STEP, STEP])
    return tl.reshape(tl.permute(columns, 0, 2, 1), x.shape)


@triton.jit
def _spread(x):
    """Add the axes along which the inputs of each output lie."""
    return x[:, :, None] if len(x.shape) == 2 else x[:, None, None]


@triton.jit
def _unpack_pairs(words, zero, scale, dtype: tl.constexpr):
    """Return the lowest nibble of each half of `words`, less `zero`, along a new last axis.

    The scale, if there is one, is applied here because Triton would put a later product in shared
    memory. `tests/support/ptx.py` evaluates the assembly for the interpreter.
    """
    offsets = (zero + (0xC300 if dtype == tl.bfloat16 else 0xE400)) * 0x10001  # -(base + zero)
    if scale is None:
        operands = [words, offsets]
    else:
        scale_bits = scale.to(dtype).to(tl.uint16, bitcast=True).to(tl.int32)
        operands = [words, offsets, scale_bits * 0x10001]
    low, high = tl.inline_asm_elementwise(
        _unpack_code(dtype, scale is not None),
        "=h,=h,r,r" if scale is None else "=h,=h,r,r,r",
        operands,
        (tl.bfloat16, tl.bfloat16) if dtype == tl.bfloat16 else (tl.float16, tl.float16),
        is_pure=True,
        pack=1,
    )
    return tl.join(low, high)


@triton.constexpr_function
def _unpack_code(dtype, has_scale):
    """Put two nibbles in the mantissas of a base of 128 or 1024, so that none needs converting."""
    ones, bases = (0x3F803F80, 0x43004300) if dtype == tl.bfloat16 else (0x3C003C00, 0x64006400)
    fma = "fma.rn.bf16x2" if dtype == tl.bfloat16 else "fma.rn.f16x2"
    scale = f"mov.b32 c, 0x80008000; {fma} pair, pair, $4, c;" if has_scale else ""
    return f"""{{
        .reg .b32 pair, c;
        lop3.b32 pair, $2, 0x000F000F, {bases}, 0xEA;
        mov.b32 c, {ones}; {fma} pair, pair, c, $3;
        {scale}
        mov.b32 {{$0, $1}}, pair;
    }}"""


@triton.jit
def dequantize_tile(
    values_ptr, scales_ptr, zeros_ptr, indices_ptr, sizes, first_n, first,
    LAYOUT: tl.constexpr, ZERO_BIAS: tl.constexpr, REGULAR: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Return the float32 tile of [inputs, outputs] from (`first`, `first_n`) of any matrix."""
    height, width, groups, group_size, group_shift, skip, _ = sizes
    n = (first_n + tl.arange(0, BLOCK_N))[None, :]
    k = tl.minimum(first + tl.arange(0, BLOCK_K), width - 1)[:, None]
    if REGULAR and LAYOUT != "nvfp4":
        group = (first + skip) >> group_shift
    elif indices_ptr is None:
        group = (k + skip) // group_size
    else:  # the indices may not be loaded yet, so clamp them
        group = tl.minimum(tl.maximum(tl.load(indices_ptr + k), 0), groups - 1)
    values = _load_values(values_ptr, first, first_n, height, width, LAYOUT, BLOCK_K, BLOCK_N)
    if LAYOUT == "awq" or LAYOUT == "gptq" or LAYOUT == "w4a16":
        word_n = (first_n + 8 * tl.arange(0, BLOCK_N // 8))[None, :]
        words = _load_zero_words(zeros_ptr, group, word_n, sizes, LAYOUT)[:, :, None]
        zeros = _zero_points(words, tl.arange(0, 8)[None, None, :], LAYOUT, ZERO_BIAS)
        values -= tl.reshape(zeros, [zeros.shape[0], BLOCK_N])
    scales = _load_scales(scales_ptr, group, n, sizes, LAYOUT)
    if LAYOUT == "nvfp4":
        scales = _widen_fp8(scales)
    return values.to(tl.float32) * scales.to(tl.float32)


@triton.jit
def _load_values(
    ptr, first, first_n, height, width,
    LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Load a tile of [inputs, outputs] from (`first`, `first_n`). Each word is loaded once."""
    k, n = (first + tl.arange(0, BLOCK_K))[:, None], (first_n + tl.arange(0, BLOCK_N))[None, :]
    if LAYOUT == "fp8":
        values = _widen_fp8(
            tl.load(ptr + n * width + k, mask=(k < width) & (n < height), other=0.0)
        )
    elif LAYOUT == "int8":
        values = tl.load(ptr + n * width + k, mask=(k < width) & (n < height), other=0)
    elif LAYOUT == "nvfp4":
        byte = (first // 2 + tl.arange(0, BLOCK_K // 2))[:, None]
        pairs = tl.load(
            ptr + n * (width // 2) + byte, mask=(byte < width // 2) & (n < height), other=0
        )
        codes = pairs[:, None, :].to(tl.int32) >> 4 * tl.arange(0, 2)[None, :, None]
        values = _widen_e2m1(tl.reshape(codes, [BLOCK_K, BLOCK_N]))
    elif LAYOUT == "awq":
        word = (first_n // 8 + tl.arange(0, BLOCK_N // 8))[None, :]
        words = tl.load(
            ptr + k * (height // 8) + word, mask=(k < width) & (word < height // 8), other=0
        )
        shifts = 4 * _awq_nibble(tl.arange(0, 8))
        values = tl.reshape(words[:, :, None] >> shifts[None, None, :], [BLOCK_K, BLOCK_N]) & 15
    else:
        word = (first // 8 + tl.arange(0, BLOCK_K // 8))[:, None]
        offsets = word * height + n if LAYOUT == "gptq" else n * (width // 8) + word
        words = tl.load(ptr + offsets, mask=(word < width // 8) & (n < height), other=0)
        shifts = 4 * tl.arange(0, 8)
        values = tl.reshape(words[:, None, :] >> shifts[None, :, None], [BLOCK_K, BLOCK_N]) & 15
    return values


@triton.jit
def _widen_fp8(values):
    """Convert FP8 to float32. Ampere has no such instruction, so there `values` are bytes."""
    if values.dtype == tl.uint8:
        widened, _ = _decode_fp8_pairs(values.to(tl.int32) << 8)
    else:
        widened = values.to(tl.float16).to(tl.float32)
    return widened


@triton.jit
def _decode_fp8_pairs(words):
    """Convert bytes 1 and 3 of each word to float32, through float16, whose bias is 8 larger."""
    words = words.to(tl.uint32, bitcast=True)
    magnitudes = words >> 1 & 0x3F803F80
    nans = magnitudes + 0x00800080 & 0x40004000  # only NaN carries into the exponent's top bit
    pairs = words & 0x80008000 | magnitudes | nans
    low = pairs.to(tl.uint16).to(tl.float16, bitcast=True)
    high = (pairs >> 16).to(tl.uint16).to(tl.float16, bitcast=True)
    return (low * 256).to(tl.float32), (high * 256).to(tl.float32)


@triton.jit
def _load_scales(ptr, group, n, sizes, LAYOUT: tl.constexpr):
    height, groups, block_height = sizes[0], sizes[2], sizes[-1]
    if LAYOUT == "fp8" or LAYOUT == "int8":
        offsets = n // block_height * groups + group
    elif LAYOUT == "w4a16" or LAYOUT == "nvfp4":
        offsets = n * groups + group
    else:
        offsets = group * height + n
    return tl.load(ptr + offsets, mask=n < height, other=0.0)


@triton.jit
def _load_zero_words(ptr, group, n, sizes, LAYOUT: tl.constexpr):
    height, groups = sizes[0], sizes[2]
    if ptr is None:
        words = tl.full(n.shape, -0x77777778, tl.int32)  # every nibble is 8
    elif LAYOUT == "w4a16":
        words = tl.load(ptr + n // 8 * groups + group, mask=n < height, other=0)
    else:
        words = tl.load(ptr + group * (height // 8) + n // 8, mask=n < height, other=0)
    return words


@triton.jit
def _zero_points(words, n, LAYOUT: tl.constexpr, ZERO_BIAS: tl.constexpr):
    return ((words >> 4 * (_awq_nibble(n % 8) if LAYOUT == "awq" else n % 8)) + ZERO_BIAS) & 15


@triton.jit
def _awq_nibble(output):
    return output // 2 + output % 2 * 4
