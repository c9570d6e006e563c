"""`--load-format npcache`: converts a pickled checkpoint once, to one NumPy file per tensor.

A conversion is built in a temporary folder and renamed into place, so it is complete or absent.
NumPy has no bfloat16 or FP8, so those are saved as unsigned integers, and the manifest has the
real type. Only a conversion imports NumPy.
"""

import hashlib
import io
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from launcher.checkpoint.plan import LocalFile, RemoteFile, StoredTensor, WeightFile
from launcher.checkpoint.sources.cache_files import file_lock, write_atomically
from launcher.checkpoint.sources.folder import stat_file
from launcher.tasks.progress import Progress
from server.core.buffer import ITEMSIZE, row_major
from server.errors import LaunchError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_READ_BYTES = 16 << 20


class ConvertedFile(NamedTuple):
    file: LocalFile
    sha256: str
    tensors: list[StoredTensor]


class _FileRecord(msgspec.Struct):
    path: str
    size: int
    mtime_ns: int = 0  # compared only for the pickles


class _ArrayRecord(msgspec.Struct):
    file: _FileRecord  # its path is relative, so that the cache can be moved
    sha256: str
    tensors: list[StoredTensor]  # several if they are tied


class _Manifest(msgspec.Struct):
    format_version: int
    sources: list[_FileRecord]
    arrays: list[_ArrayRecord]


def load(cache_dir: Path, sources: Sequence[WeightFile]) -> list[ConvertedFile] | None:
    """Return the conversion of exactly these pickles, if it exists and is complete."""
    if any(isinstance(source, RemoteFile) for source in sources):
        return None
    folder = _folder(cache_dir, sources)
    try:
        manifest = msgspec.json.decode((folder / "manifest.json").read_bytes(), type=_Manifest)
        files = [stat_file(str(folder / array.file.path)) for array in manifest.arrays]
    except (OSError, msgspec.DecodeError):
        return None
    pairs = list(zip(manifest.arrays, files, strict=True))
    is_current = (manifest.format_version, manifest.sources) == (FORMAT_VERSION, _records(sources))
    if not is_current or any(array.file.size != file.size for array, file in pairs):
        return None
    return [ConvertedFile(file, array.sha256, array.tensors) for array, file in pairs]


def convert(
    cache_dir: Path,
    sources: Sequence[WeightFile],
    tensors: Sequence[Sequence[StoredTensor]],
    progress: Progress,
) -> None:
    """Convert the given tensors of each pickle. Raise `OSError` if the cache cannot be written."""
    names: dict[tuple[WeightFile, StoredTensor], list[str]] = defaultdict(list)
    for source, described in zip(sources, tensors, strict=True):
        for tensor in described:
            if tensor.dtype in ITEMSIZE:
                names[source, replace(tensor, name="")].append(tensor.name)

    folder = _folder(cache_dir, sources)
    partial = folder.with_suffix(".partial")
    with file_lock(folder.with_suffix(".lock"), progress.advance):
        if load(cache_dir, sources) is not None:  # another launcher converted it meanwhile
            return
        logger.info("Converting the checkpoint to NumPy files in %s", folder)
        for stale in (partial, folder):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            partial.mkdir()
            arrays = [
                _save(source, tensor, aliases, partial / f"{number:05}.npy", progress)
                for number, ((source, tensor), aliases) in enumerate(names.items())
            ]
            manifest = _Manifest(FORMAT_VERSION, _records(sources), arrays)
            write_atomically(partial / "manifest.json", msgspec.json.encode(manifest))
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _records(sources: Sequence[WeightFile]) -> list[_FileRecord]:
    return [_FileRecord(*astuple(source)) for source in sources]


def _folder(cache_dir: Path, sources: Sequence[WeightFile]) -> Path:
    key = hashlib.sha256(os.fsencode(os.path.dirname(sources[0].path))).hexdigest()[:16]
    return cache_dir.absolute() / "npcache" / key


def _save(
    source: WeightFile, tensor: StoredTensor, names: list[str], path: Path, progress: Progress
) -> _ArrayRecord:
    import numpy as np

    itemsize = ITEMSIZE[tensor.dtype]
    dtype = np.dtype(f"<u{itemsize}" if tensor.dtype.startswith(("bf", "float8")) else tensor.dtype)
    header = io.BytesIO()
    description = {"descr": dtype.str, "fortran_order": False, "shape": tensor.shape}
    np.lib.format.write_array_header_1_0(header, description)

    digest = hashlib.sha256(header.getvalue())
    with path.open("wb") as file:
        file.write(header.getvalue())
        for rows in _read_rows(source, tensor):
            digest.update(rows)
            progress.advance(file.write(rows))
        file.flush()
        os.fsync(file.fileno())
        size = file.tell()
    tensors = [StoredTensor(name, tensor.dtype, tensor.shape, header.tell()) for name in names]
    return _ArrayRecord(_FileRecord(path.name, size), digest.hexdigest(), tensors)


def _read_rows(source: WeightFile, tensor: StoredTensor) -> Iterator[bytes]:
    """Yield a tensor's bytes in row-major order, without mapping the file."""
    import numpy as np

    itemsize = ITEMSIZE[tensor.dtype]
    height, *inner = tensor.shape or (1,)
    strides = [step * itemsize for step in tensor.stride or row_major((height, *inner))]
    # Each row of a transposed tensor is spread over nearly all of it, so that is read in one go.
    rows = max(1, _READ_BYTES // strides[0]) if strides[0] == max(strides) > 0 else height
    with open(source.path, "rb") as file:
        for row in range(0, height, rows):
            shape = (min(rows, height - row), *inner)
            span = itemsize + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
            file.seek(tensor.offset + row * strides[0])
            if len(content := file.read(span)) < span:
                raise LaunchError(f"{source.path} has shrunk since it was described. Start again.")
            yield np.ndarray(shape, f"u{itemsize}", content, strides=strides).tobytes()
