"""Parses a safetensors header. The library does not give byte offsets, which the plan needs."""

import math
from typing import Annotated

import msgspec

from launcher.checkpoint.formats import file_start
from launcher.checkpoint.plan import StoredTensor, WeightFile
from server.errors import LaunchError

# The safetensors library reads no header past 100 MB, which is about 750,000 tensors of a model.
MAX_HEADER_BYTES = 128 << 20
MAX_TENSORS = 1_000_000
FIRST_READ = 64 << 10  # most headers fit, so one range request is enough

_DTYPES = {  # each type's name in torch, and its size in bits
    "BOOL": ("bool", 8),
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    "F4": ("float4_e2m1fn", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F16": ("float16", 16),
    "BF16": ("bfloat16", 16),
    "F32": ("float32", 32),
    "F64": ("float64", 64),
    "C64": ("complex64", 64),
}

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[_Size, _Size]


def read_header(file: WeightFile, head: file_start.Head) -> list[StoredTensor]:
    """Return the tensors in file order. They must fill the file, with no gap or overlap."""
    content = head(FIRST_READ)
    file_start.check_is_weight_file(file, content)
    start = 8 + int.from_bytes(content[:8], "little")
    if start - 8 > MAX_HEADER_BYTES:
        raise _invalid_error(file, f"its header claims {start - 8} bytes, past {MAX_HEADER_BYTES}")
    if start > file.size:
        raise file_start.truncated_error(file, start)
    if start > len(content):
        content = head(start)

    tensors, end = [], 0
    for name, entry in _parse_entries(file, content[8:start]):
        if entry.dtype not in _DTYPES:
            raise _invalid_error(file, f"{name} has the unknown type {entry.dtype}")
        dtype, bits = _DTYPES[entry.dtype]
        if entry.data_offsets[0] != end:
            raise _invalid_error(file, f"{name} does not start where the tensor before it ends")
        tensors.append(StoredTensor(name, dtype, entry.shape, start + end))
        if (entry.data_offsets[1] - end) * 8 != math.prod(entry.shape) * bits:
            raise _invalid_error(file, f"the bytes of {name} do not fit its shape and type")
        end = entry.data_offsets[1]
    if start + end > file.size:
        raise file_start.truncated_error(file, start + end)
    if start + end < file.size:
        raise _invalid_error(file, f"{file.size - start - end} bytes follow its last tensor")
    return tensors


def _parse_entries(file: WeightFile, header: bytes) -> list[tuple[str, _HeaderEntry]]:
    decode_entry = msgspec.json.Decoder(_HeaderEntry).decode
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        msgspec.json.decode(raw.pop("__metadata__", b"null"), type=dict[str, str] | None)
        if len(raw) > MAX_TENSORS:
            raise LaunchError(
                f"{file.path} lists {len(raw)} tensors, past {MAX_TENSORS}. "
                "Save the model in smaller shards."
            )
        entries = [(name, decode_entry(entry)) for name, entry in raw.items()]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _invalid_error(file, f"its header is malformed ({error})") from error
    return sorted(entries, key=lambda item: item[1].data_offsets)


def _invalid_error(file: WeightFile, why: str) -> LaunchError:
    return LaunchError(
        f"{file.path} is not a valid safetensors file: {why}. {file_start.FETCH_AGAIN}"
    )
