"""Holds one `Frontend` for each model, and routes a request by the model name that it gives."""

from server.frontend.errors import UnknownModelError
from server.frontend.frontend import Frontend
from server.frontend.generation import RidRegistry
from server.frontend.lifecycle import Lifecycle
from server.frontend.offload import TextThreads
from server.frontend.text.options import ImageOptions
from server.frontend.tokenization import ImageSupport

DEFAULT_NAME = "default"  # SGLang's clients send this to mean the base model.


class Frontends:
    """Each model has its own queue, so a flood of requests for one cannot starve another."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        max_sequences: int,
        image_options: ImageOptions,
        other_names: tuple[str, ...] = (),
    ) -> None:
        threads, rids, images = TextThreads(), RidRegistry(), ImageSupport(image_options)
        self.by_name = {
            name: Frontend(model, max_sequences, threads, rids, images)
            for name, model in lifecycle.models.items()
        }
        self.first = next(iter(self.by_name.values()))
        self.has_several = len(self.by_name) > 1
        self.base_names = (*self.by_name, *other_names)

    def pick(self, name: str | None) -> Frontend:
        """Find a model or an adapter. None is the first model.

        A single model answers to any name, unless it has adapter slots. There an unknown name may
        be a misspelt or lost adapter, whose requests the base model must not answer.
        """
        if name is None:
            return self.first
        if name in self.base_names:
            return self.by_name.get(name, self.first)
        if not self.has_several and (name == DEFAULT_NAME or self.first.lifecycle.adapters is None):
            return self.first
        return self._pick_adapter(name)

    def pick_or_all(self, name: str | None) -> list[Frontend]:
        return list(self.by_name.values()) if name is None else [self.pick(name)]

    def adapter_name(self, base: str, adapter: str) -> str:
        """Return the name under which replies and /v1/models show an adapter."""
        return f"{base}:{adapter}" if self.has_several else adapter

    def _pick_adapter(self, name: str) -> Frontend:
        """Resolve `BASE:NAME`, or a bare `NAME` that only one model's adapters have had."""
        base, _, adapter = name.rpartition(":")
        owners = {
            owner: adapters
            for owner, frontend in self.by_name.items()
            if (adapters := frontend.lifecycle.adapters) is not None and adapters.knows(adapter)
            if base in ("", owner) or not self.has_several
        }
        if len(owners) > 1:
            message = f"Several models have an adapter {adapter!r}. Send BASE:NAME."
            raise UnknownModelError("model", message)
        for owner, adapters in owners.items():
            if adapter in adapters.by_name:
                return self.by_name[owner].with_adapter(adapter, self.adapter_name(owner, adapter))
        what = "adapter" if owners or base in self.base_names else "model"
        raise UnknownModelError(
            "model", f"There is no {what} {name[:200]!r}. /v1/models lists them."
        )
