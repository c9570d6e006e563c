"""Holds one `Frontend` for each model, and routes a request by the model name that it gives."""

from server.frontend.errors import UnknownModelError
from server.frontend.frontend import Frontend
from server.frontend.lifecycle import Lifecycle
from server.frontend.offload import TextThreads


class Frontends:
    """Each model has its own queue, so a flood of requests for one cannot starve another."""

    def __init__(
        self, lifecycle: Lifecycle, max_sequences: int, other_names: tuple[str, ...] = ()
    ) -> None:
        threads = TextThreads()
        self.by_name = {
            name: Frontend(model, max_sequences, threads)
            for name, model in lifecycle.models.items()
        }
        self.first = next(iter(self.by_name.values()))
        self.has_several = len(self.by_name) > 1
        self.base_names = (*self.by_name, *other_names)

    def pick(self, name: str | None) -> Frontend:
        """Find a model or an adapter. A single model answers to any name, and None is the first."""
        if name is not None and name not in self.base_names and (view := self._pick_adapter(name)):
            return view
        if name is None or not self.has_several:
            return self.first
        if name not in self.by_name:
            message = f"There is no model {name[:200]!r}. /v1/models lists them."
            raise UnknownModelError("model", message)
        return self.by_name[name]

    def pick_or_all(self, name: str | None) -> list[Frontend]:
        return list(self.by_name.values()) if name is None else [self.pick(name)]

    def adapter_name(self, base: str, adapter: str) -> str:
        """Return the name under which replies and /v1/models show an adapter."""
        return f"{base}:{adapter}" if self.has_several else adapter

    def _pick_adapter(self, name: str) -> Frontend | None:
        """Resolve `BASE:NAME`, or a bare `NAME` that an adapter has or had before its unload."""
        base, _, adapter = name.rpartition(":")
        has_base = base in self.base_names
        if self.has_several and base and not has_base:
            return None
        # Without a base, look the adapter up by name. A single model's base may be an alias.
        owners = [
            owner
            for owner, frontend in self.by_name.items()
            if (adapters := frontend.lifecycle.adapters) is not None
            and (owner == base or not self.has_several if has_base else adapters.knows(adapter))
        ]
        if not (owners and adapter):
            return None
        if len(owners) > 1:
            message = f"Several models have an adapter {adapter!r}. Send BASE:NAME."
            raise UnknownModelError("model", message)
        return self.by_name[owners[0]].with_adapter(adapter, self.adapter_name(owners[0], adapter))
