"""A model's LoRA adapters by name, and how many requests still use each."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from server.frontend.errors import UnknownModelError
from server.frontend.request import GenerationRequest

_REMEMBERED_NAMES = 4096


class Adapter(NamedTuple):
    id: int  # never reused, so no cached prefix outlives its adapter's weights
    path: str


class Adapters(ABC):
    """If `load` or `unload` fails, it raises `LaunchError` and changes nothing."""

    def __init__(self, listed: Mapping[str, Adapter]) -> None:
        self.by_name = dict(listed)
        self.users = Counter[int]()  # prompts that are waiting or running, by id
        self.served = Counter[int]()  # all prompts that have used each adapter, by id
        self._unloaded: set[int] = set()  # the ids of unloaded adapters that are still in use
        self._former_names: dict[str, None] = {}

    @abstractmethod
    async def load(self, name: str, path: str, *, in_place: bool) -> None:
        """Add an adapter. With `in_place`, it takes over its name once it has been verified."""

    @abstractmethod
    async def unload(self, name: str) -> None:
        """Refuse new requests for the adapter. Those that already use it run to their end."""

    def knows(self, name: str) -> bool:
        """Recognize unloaded adapters too, so that their clients never get the base model."""
        return name in self.by_name or name in self._former_names

    @contextmanager
    def use(
        self, requests: Sequence[GenerationRequest], default: str
    ) -> Iterator[list[GenerationRequest]]:
        """Yield the requests with their adapters' ids, and keep those adapters loaded meanwhile."""
        ids = [self._id(request, default) for request in requests]
        used = Counter(filter(None, ids))
        self.users += used
        self.served.update(used)
        try:
            yield [
                replace(request, adapter_id=id) for request, id in zip(requests, ids, strict=True)
            ]
        finally:
            self.users -= used
            self._drop_unused()

    @abstractmethod
    def _drop(self, id: int) -> None:
        """Free an adapter's weights."""

    def _remove(self, name: str) -> None:
        self._unloaded.add(self.by_name.pop(name).id)
        self._former_names[name] = None
        if len(self._former_names) > _REMEMBERED_NAMES:
            del self._former_names[next(iter(self._former_names))]
        self._drop_unused()

    def _drop_unused(self) -> None:
        for id in self._unloaded - self.users.keys():
            self._unloaded.remove(id)
            del self.served[id]
            self._drop(id)

    def _id(self, request: GenerationRequest, default: str) -> int:
        if not (name := request.adapter or default):
            return 0
        if name not in self.by_name:
            message = f"There is no adapter {name[:200]!r}. /v1/models lists them."
            raise UnknownModelError("lora_path" if request.adapter else "model", message)
        return self.by_name[name].id
