"""Gives Triton's interpreter bfloat16 and FP8 arithmetic, for the tests of the CUDA kernels.

NumPy has neither type, so the interpreter keeps their bits in integers. It then adds and multiplies
those integers, and its casts round wrongly. The builder here computes in float32 instead, and
rounds through torch.
"""

from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tests.support import ptx

# Triton's name for each type that NumPy lacks, with torch's type and the integer that holds it.
_NARROW = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
_FP8_MAX = 448


def repair():
    interpreter.interpreter_builder.__class__ = _Builder


def _is_narrow(dtype):
    return dtype.scalar.name in _NARROW


def _widen(value):
    if not _is_narrow(value.dtype):
        return value
    dtype, _ = _NARROW[value.dtype.scalar.name]
    return TensorHandle(torch.tensor(np.array(value.data)).view(dtype).float().numpy(), tl.float32)


def _round(data, dtype):
    narrow, bits = _NARROW[dtype.scalar.name]
    values = torch.tensor(np.array(data, dtype=np.float32))
    if narrow == torch.float8_e4m3fn:  # the GPU's cast saturates, whereas torch's may give NaN
        values = values.clamp(-_FP8_MAX, _FP8_MAX)
    return TensorHandle(values.to(narrow).view(bits).numpy(), dtype.scalar)


class _Builder(InterpreterBuilder):
    def get_bf16(self, value):
        return _round([value], tl.bfloat16)

    def cast_impl(self, src, dst_type):
        if _is_narrow(dst_type):
            return _round(_widen(src).data, dst_type)
        return super().cast_impl(_widen(src), dst_type)

    def create_fp_to_fp(self, src, dst_type, rounding_mode):
        if rounding_mode == ir.ROUNDING_MODE.RTZ:
            return super().create_fp_to_fp(src, dst_type, rounding_mode)
        return self.cast_impl(src, dst_type)

    def binary_op(self, lhs, rhs, op):
        if not _is_narrow(lhs.dtype):
            return super().binary_op(lhs, rhs, op)
        result = op(_widen(lhs).data, _widen(rhs).data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else _round(result, lhs.dtype)

    def create_fma(self, x, y, z):
        if not _is_narrow(z.dtype):
            return super().create_fma(x, y, z)
        return _round(_widen(x).data.astype(np.float64) * _widen(y).data + _widen(z).data, z.dtype)

    def create_dot(self, a, b, *others):
        return super().create_dot(_widen(a), _widen(b), *others)

    def create_inline_asm(self, code, constraints, values, types, is_pure, pack):
        assert pack == 1 and all(kind.scalar.primitive_bitwidth == 16 for kind in types)
        outputs = ptx.evaluate(code, len(types), [value.data for value in values])
        results = [
            TensorHandle(bits.astype(np.uint16).view(interpreter._get_np_dtype(kind)), kind.scalar)
            for bits, kind in zip(outputs, types, strict=True)
        ]
        return SimpleNamespace(get_result=results.__getitem__)
