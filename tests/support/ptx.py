"""Evaluates the few PTX instructions of our inline assembly, which Triton's interpreter lacks."""

import re

import numpy as np
import torch

_HALVES = {"fma.rn.bf16x2": torch.bfloat16, "fma.rn.f16x2": torch.float16}


def evaluate(code, outputs, inputs):
    """Return the bits of the first `outputs` operands, given the others as arrays of 32 bits."""
    registers = {f"${outputs + i}": array.astype(np.uint32) for i, array in enumerate(inputs)}

    def read(operand):
        if operand in registers:
            return registers[operand]
        return np.full(inputs[0].shape, int(operand, 0), np.uint32)

    for name, text in re.findall(r"([.\w]+) ([^;]+);", code):
        target, *sources = re.findall(r"\{.*?\}|[^,\s]+", text)
        if name == ".reg":
            continue
        operands = list(map(read, sources))
        if name == "mov.b32" and target.startswith("{"):
            low, high = re.findall(r"\$\d+", target)
            registers[low], registers[high] = operands[0] & 0xFFFF, operands[0] >> 16
        elif name == "mov.b32":
            (registers[target],) = operands
        elif name == "lop3.b32":
            registers[target] = _lookup_bits(*operands[:3], int(sources[3], 0))
        else:
            a, b, c = (torch.tensor(x)[..., None].view(_HALVES[name]).double() for x in operands)
            registers[target] = (a * b + c).to(_HALVES[name]).view(torch.uint32)[..., 0].numpy()
    return [registers[f"${index}"] for index in range(outputs)]


def _lookup_bits(a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result
