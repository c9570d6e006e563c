"""Loads and unloads a model's LoRA adapters while it serves. Imported only if LoRA is enabled."""

import logging
from functools import partial
from typing import TYPE_CHECKING

from launcher.checkpoint.options import LoraOptions
from launcher.cluster.interface import AdapterSource
from launcher.ipc.messages import DropAdapter
from launcher.loading.adapters import AdapterLoader
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation
from server.errors import LaunchError
from server.frontend.adapters import Adapter, Adapters

if TYPE_CHECKING:
    from launcher.lifecycle.model import Model

logger = logging.getLogger(__name__)


class ModelAdapters(Adapters):
    def __init__(self, model: "Model", options: LoraOptions) -> None:
        self.loader = AdapterLoader(options, model.ranks, model.server.cluster)
        sources = self.loader.sources.values()
        super().__init__({source.name: Adapter(source.id, source.path) for source in sources})
        self._model, self._max_loaded = model, options.max_loaded
        self._last_id = len(sources)
        model.engine.text_only_adapters = self.loader.text_only_ids

    async def load(self, name: str, path: str, *, in_place: bool) -> None:
        await self._model.run_operation(partial(self._load, name, path, in_place))

    async def unload(self, name: str) -> None:
        if name not in self.by_name:
            raise LaunchError(f"There is no adapter {name!r}. /v1/models lists them.")
        await self._model.run_operation(partial(self._unload, name))

    def unload_rejected(self) -> None:
        """Unload the adapters that a load has dropped, and refuse the requests held for them."""
        names = {adapter.id: name for name, adapter in self.by_name.items()}
        while self.loader.rejected:
            id, reason = self.loader.rejected.popitem()
            message = f"The adapter {names.get(id, 'of this request')} was unloaded. {reason}"
            logger.error("%s", message)
            self._model.engine.refused_adapters[id] = message
            if id in names:
                self._remove(names[id])

    async def _load(self, name: str, path: str, in_place: bool) -> None:
        if name in self.by_name and not in_place:
            raise LaunchError(
                f"An adapter is already named {name!r}. Unload it first, or set load_inplace."
            )
        if name not in self.by_name and len(self.by_name) == self._max_loaded:
            raise LaunchError(
                f"{len(self.by_name)} adapters are loaded, which is all that --max-loaded-loras "
                "allows. Unload one first."
            )
        await self._model.ensure_planned()
        self._last_id += 1
        source = AdapterSource(self._last_id, name, path)
        try:
            await self._model.perform(Operation.LOAD_ADAPTER, adapter=source)
        except LaunchError:
            self._drop(source.id)
            raise
        if name in self.by_name:
            self._remove(name)
        self.by_name[name] = Adapter(source.id, path)
        logger.info("Loaded the adapter %r from %r", name, path)

    async def _unload(self, name: str) -> None:
        if name in self.by_name:  # Another call may have come first.
            self._remove(name)
            logger.info("Unloaded the adapter %r", name)

    def _drop(self, id: int) -> None:
        self._model.engine.refused_adapters.pop(id, None)
        self.loader.keep_only(self.loader.sources.keys() - {id})
        if not self._model.machine.has_ended:
            self._model.server.spawn(self._model.ranks.call(DropAdapter(id), Progress()))
