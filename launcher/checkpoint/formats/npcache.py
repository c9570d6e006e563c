"""`--load-format npcache`: a pickled checkpoint, converted once to a NumPy file per tensor.

A conversion is built in a folder of its own and renamed into place, so it is whole or absent.
NumPy has no bfloat16 or FP8: those are saved as unsigned integers, and the manifest has the type.
"""

import hashlib
import io
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from launcher.checkpoint.plan import StoredTensor, WeightFile
from launcher.checkpoint.sources.cache_files import file_lock, write_atomically
from launcher.checkpoint.sources.folder import stat_file
from launcher.tasks.progress import Progress
from server.errors import LaunchError
from server.layers.parameters import ITEMSIZE, row_major

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_CHUNK_BYTES = 16 << 20


class Array(msgspec.Struct, frozen=True):
    file: WeightFile
    sha256: str
    tensors: list[StoredTensor]  # more than one if they are tied


class _Manifest(msgspec.Struct):
    format_version: int
    sources: tuple[WeightFile, ...]
    arrays: list[Array]  # their paths are relative, so that the cache can be moved


def load(cache_dir: Path, sources: tuple[WeightFile, ...]) -> list[Array] | None:
    """The conversion of exactly these files, if it is there and whole."""
    folder = _folder(cache_dir, sources)
    try:
        manifest = msgspec.json.decode((folder / "manifest.json").read_bytes(), type=_Manifest)
        files = [stat_file(str(folder / array.file.path)) for array in manifest.arrays]
    except (OSError, msgspec.DecodeError):
        return None
    pairs = list(zip(manifest.arrays, files, strict=True))
    is_current = (manifest.format_version, manifest.sources) == (FORMAT_VERSION, sources)
    if not is_current or any(array.file.size != file.size for array, file in pairs):
        return None
    return [replace(array, file=file) for array, file in pairs]


def convert(
    cache_dir: Path,
    sources: tuple[WeightFile, ...],
    tensors: Sequence[Sequence[StoredTensor]],
    progress: Progress,
) -> None:
    """Raises `OSError` if the cache cannot be written."""
    folder = _folder(cache_dir, sources)
    with file_lock(folder.with_suffix(".lock"), progress.advance):
        if load(cache_dir, sources) is None:
            logger.info("Converting the checkpoint to NumPy files in %s", folder)
            _build(folder, sources, tensors, progress)


def _folder(cache_dir: Path, sources: tuple[WeightFile, ...]) -> Path:
    key = hashlib.sha256(os.fsencode(os.path.dirname(sources[0].path))).hexdigest()[:16]
    return cache_dir.absolute() / "npcache" / key


def _build(
    folder: Path,
    sources: tuple[WeightFile, ...],
    tensors: Sequence[Sequence[StoredTensor]],
    progress: Progress,
) -> None:
    names: dict[tuple[WeightFile, StoredTensor], list[str]] = defaultdict(list)
    for source, described in zip(sources, tensors, strict=True):
        for tensor in described:
            if tensor.dtype in ITEMSIZE:
                names[source, replace(tensor, name="")].append(tensor.name)

    partial = folder.with_suffix(".partial")
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    try:
        partial.mkdir()
        arrays = [
            _save(source, tensor, aliases, partial / f"{number:05}.npy", progress)
            for number, ((source, tensor), aliases) in enumerate(names.items())
        ]
        manifest = msgspec.json.encode(_Manifest(FORMAT_VERSION, sources, arrays))
        write_atomically(partial / "manifest.json", manifest)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _save(
    source: WeightFile, tensor: StoredTensor, names: list[str], path: Path, progress: Progress
) -> Array:
    import numpy as np

    itemsize = ITEMSIZE[tensor.dtype]
    dtype = np.dtype(f"<u{itemsize}" if tensor.dtype.startswith(("bf", "float8")) else tensor.dtype)
    header = io.BytesIO()
    description = {"descr": dtype.str, "fortran_order": False, "shape": tensor.shape}
    np.lib.format.write_array_header_1_0(header, description)

    digest = hashlib.sha256(header.getvalue())
    with path.open("wb") as file:
        file.write(header.getvalue())
        for chunk in _read_rows(source, tensor):
            digest.update(chunk)
            progress.advance(file.write(chunk))
        file.flush()
        os.fsync(file.fileno())
        size = file.tell()
    tensors = [StoredTensor(name, tensor.dtype, tensor.shape, header.tell()) for name in names]
    return Array(WeightFile(path.name, size), digest.hexdigest(), tensors)


def _read_rows(source: WeightFile, tensor: StoredTensor) -> Iterator[bytes]:
    """The tensor in row-major order, by plain reads."""
    import numpy as np

    itemsize = ITEMSIZE[tensor.dtype]
    height, *inner = tensor.shape or (1,)
    strides = [step * itemsize for step in tensor.stride or row_major((height, *inner))]
    # Each row of a transposed tensor is spread over nearly all of it, so that is read at once.
    rows = max(1, _CHUNK_BYTES // strides[0]) if strides[0] == max(strides) > 0 else height
    with open(source.path, "rb") as file:
        for row in range(0, height, rows):
            shape = (min(rows, height - row), *inner)
            span = itemsize + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
            file.seek(tensor.offset + row * strides[0])
            if len(content := file.read(span)) < span:
                raise LaunchError(f"{source.path} has shrunk since it was described. Start again.")
            yield np.ndarray(shape, f"u{itemsize}", content, strides=strides).tobytes()
