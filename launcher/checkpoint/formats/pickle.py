"""Reads files that `torch.save` wrote.

The front calls `check_archive`, which must not import torch. A rank then calls `describe`.
"""

import os
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from launcher.checkpoint.formats.file_start import FETCH_AGAIN, Head, check_is_weight_file
from launcher.checkpoint.plan import LocalFile, StoredTensor, WeightFile
from server.errors import LaunchError
from server.memory_file import create_memory_file

if TYPE_CHECKING:
    import torch

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "module")
_RESAVE_REMEDY = "Save the model's state dict alone, or convert it to safetensors."


class _MappedArea(NamedTuple):
    start: int
    stop: int
    offset: int  # in the file


def check_archive(file: WeightFile, head: Head) -> None:
    """Run the checks that need no torch, to refuse a bad file before a rank has started."""
    content = head(64)
    check_is_weight_file(file, content)
    if content.startswith(b"\x80"):
        raise LaunchError(
            f"{file.path} is a bare pickle, as torch wrote before 1.6, and cannot be read in "
            "place. Convert it to safetensors, or save it again with a current torch."
        )
    if not content.startswith(b"PK\x03\x04"):
        raise LaunchError(f"{file.path} was not written by torch.save. {FETCH_AGAIN}")
    if isinstance(file, LocalFile) and not zipfile.is_zipfile(file.path):
        raise LaunchError(f"{file.path} is truncated: its zip directory is missing. {FETCH_AGAIN}")


def describe(path: str, *, use_mmap: bool = True) -> list[StoredTensor]:
    """List a file's tensors. torch maps the file, so a tensor's address gives its offset."""
    import torch

    state = _state_dict(_load(path, use_mmap), path)
    mappings = _file_mappings()
    described = []
    for name, tensor in state.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        if not tensor.numel():
            described.append(StoredTensor(name, dtype, tuple(tensor.shape), offset=0))
            continue
        address = tensor.data_ptr() if tensor.layout == torch.strided else 0
        mapping = next((area for area in mappings if area.start <= address < area.stop), None)
        if mapping is None:
            raise LaunchError(
                f"{name} in {path} is not a dense tensor with values. {_RESAVE_REMEDY}"
            )
        offset = mapping.offset + address - mapping.start
        stride = None if tensor.is_contiguous() else tensor.stride()
        described.append(StoredTensor(name, dtype, tuple(tensor.shape), offset, stride))
    return described


def _load(path: str, use_mmap: bool) -> object:
    import torch

    try:
        _check_readable_in_place(path)
        with nullcontext(path) if use_mmap else _hollow_copy(path) as mapped:
            return torch.load(mapped, map_location="cpu", weights_only=True, mmap=True)
    except LaunchError:
        raise
    except pickle.UnpicklingError as error:
        name = re.search(r"GLOBAL (\S+)", str(error))
        what = f"pickled code ({name[1]})" if name else "more than weights"
        raise LaunchError(f"{path} holds {what}, which is never run. {_RESAVE_REMEDY}") from error
    except zipfile.BadZipFile as error:
        raise LaunchError(
            f"{path} is truncated, or in the format that torch wrote before 1.6. "
            "Download it again, or convert it to safetensors."
        ) from error
    except Exception as error:  # a damaged pickle can fail in any way
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise LaunchError(f"{path} cannot be read: {cause}. Download it again.") from error


@contextmanager
def _hollow_copy(path: str) -> Iterator[str]:
    """Copy the archive into a sparse file in memory, leaving out the tensors' bytes."""
    with open(path, "rb") as source, open(create_memory_file("archive"), "wb") as copy:
        records = sorted(zipfile.ZipFile(source).infolist(), key=attrgetter("header_offset"))
        ends = [*(record.header_offset for record in records[1:]), os.path.getsize(path)]
        for record, end in zip(records, ends, strict=True):
            start, size = record.header_offset, record.file_size
            spans = [(start, end)]
            if re.fullmatch(r"[^/]*/data/[^/]+", record.filename):
                # Headers and padding surround the values, and these two spans cover them.
                spans = [(start, end - size), (start + size, end)]
            for first, last in spans:
                copy.seek(source.seek(first))
                copy.write(source.read(max(0, last - first)))
        copy.flush()
        yield f"/proc/self/fd/{copy.fileno()}"


def _check_readable_in_place(path: str) -> None:
    """Refuse a compressed archive: torch would map it without an error, and read noise."""
    with zipfile.ZipFile(path) as archive:
        for record in archive.infolist():
            if record.compress_type != zipfile.ZIP_STORED:
                raise LaunchError(f"{path} is compressed, or is TorchScript. {_RESAVE_REMEDY}")
            if record.filename.endswith("/byteorder") and archive.read(record) != b"little":
                raise LaunchError(f"{path} is big-endian. {_RESAVE_REMEDY}")


def _state_dict(content: object, path: str) -> dict[str, "torch.Tensor"]:
    """Find the state dict, which trainers nest under a key beside the optimizer's state."""
    import torch

    while isinstance(content, Mapping):
        nested = [key for key, value in content.items() if isinstance(value, Mapping) and value]
        if known := [key for key in _STATE_DICT_KEYS if key in nested]:
            content = content[known[0]]
        elif tensors := {
            str(name): value
            for name, value in content.items()
            # Keep an empty weight, so that the planner can explain the error.
            if isinstance(value, torch.Tensor) and (value.numel() or str(name).endswith(".weight"))
        }:
            return tensors
        elif len(nested) > 1:
            keys = ", ".join(map(str, nested))
            raise LaunchError(
                f"{path} could have its weights under any of {keys}. {_RESAVE_REMEDY}"
            )
        else:
            content = content[nested[0]] if nested else None
    raise LaunchError(f"{path} holds no state dict. {_RESAVE_REMEDY}")


def _file_mappings() -> list[_MappedArea]:
    """List the mapped files from /proc, because torch does not say where it mapped one."""
    mappings = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, _, offset, _, inode, *_ = line.split()
        if int(inode):
            start, stop = addresses.split(b"-")
            mappings.append(_MappedArea(int(start, 16), int(stop, 16), int(offset, 16)))
    return mappings
