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
    """To refuse, `load` and `unload` raise `LaunchError` and leave the server as it was."""

    def __init__(self, listed: Mapping[str, Adapter]) -> None:
        self.by_name = dict(listed)
        self.users = Counter[int]()  # prompts that are waiting or running, by id
        self.served = Counter[int]()  # prompts so far
        self._unloaded: set[int] = set()  # but still in use
        self._former_names: dict[str, None] = {}

    @abstractmethod
    async def load(self, name: str, path: str) -> None: ...

    @abstractmethod
    async def unload(self, name: str) -> None:
        """Refuse new requests for the adapter. Those that already use it run to their end."""

    def knows(self, name: str) -> bool:
        """Return True also for an unloaded adapter, whose clients must not get the base model."""
        return name in self.by_name or name in self._former_names

    @contextmanager
    def use(
        self, requests: Sequence[GenerationRequest], default: str
    ) -> Iterator[list[GenerationRequest]]:
        """Yield the requests with their adapters' ids, and keep those adapters until the end."""
        ids = [self._id(request.adapter or default, bool(request.adapter)) for request in requests]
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

    def _id(self, name: str, is_lora_path: bool) -> int:
        if name and name not in self.by_name:
            error = UnknownModelError(f"There is no adapter {name[:200]!r}. /v1/models lists them.")
            error.param = "lora_path" if is_lora_path else "model"
            raise error
        return self.by_name[name].id if name else 0
