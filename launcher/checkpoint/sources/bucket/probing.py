"""Finds a model's files by name, for `BucketRepository`, in a folder that cannot be listed.

obstore rejects a whole listing if one name in it has a doubled slash, a control character or a part
that is only dots. Nearly all models use the standard names, so each of those is asked for instead.
"""

import logging
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

import msgspec

from launcher.checkpoint.sources.bucket.errors import OddNameError
from launcher.checkpoint.sources.bucket.store import Listing, Store, StoredObject
from launcher.checkpoint.sources.small_files import SMALL_FILE_NAMES, TEMPLATE_FOLDER
from launcher.checkpoint.threads import IO_THREADS, map_threads
from launcher.tasks.progress import Progress

logger = logging.getLogger(__name__)

T = TypeVar("T")

_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "consolidated.safetensors")
_INDEXES = tuple(f"{name}.index.json" for name in _WEIGHTS)
_OTHER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "SHA256SUMS")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Module(msgspec.Struct):
    path: str = ""


def list_folder(store: Store, folder: str = "", *, is_patient: bool = False) -> Listing:
    """List a folder of a model's prefix, or else find the files in it that a load can need."""
    try:
        return store.list(folder, is_patient=is_patient)
    except OddNameError as error:
        if folder == TEMPLATE_FOLDER:  # a template may have any name
            raise
        if folder:
            listing = Listing(find_objects(store, [f"{folder}/config.json"]), [])
        else:
            listing = _find_top_level(store)
        if not listing.objects:
            raise
        logger.info("Looking only for the standard file names. %s", error)
        return listing


def find_objects(store: Store, names: Iterable[str]) -> dict[str, StoredObject]:
    ordered = sorted(names)
    found = map_threads(store.stat, ordered, IO_THREADS, Progress())
    return {name: listed for name, listed in zip(ordered, found, strict=True) if listed}


def _find_top_level(store: Store) -> Listing:
    objects = find_objects(store, [*SMALL_FILE_NAMES, *_WEIGHTS, *_INDEXES, *_OTHER_FILES])
    indexes = [_read_json(store, objects, name, _Index) for name in _INDEXES]
    shards = {name for index in indexes if index for name in index.weight_map.values()}
    modules = _read_json(store, objects, "modules.json", list[_Module]) or []
    paths = [TEMPLATE_FOLDER, *(posixpath.normpath(module.path) for module in modules)]
    paths += [name for name in shards if "/" in name]
    folders = {f"{path.partition('/')[0]}/" for path in paths if path != "."}
    objects |= find_objects(store, (name for name in shards if "/" not in name))
    return Listing(objects, sorted(folders) if objects else [])


def _read_json(
    store: Store, objects: dict[str, StoredObject], name: str, kind: type[T]
) -> T | None:
    if (listed := objects.get(name)) and listed.size:
        with suppress(msgspec.DecodeError):  # the file's own reader reports that
            return msgspec.json.decode(bytes(store.read(name, listed, 0, listed.size)), type=kind)
    return None
