"""Imports torch without the modules that a server never calls, which saves a third of the time.

Each of those modules gets a placeholder. Accessing any of them later imports them all, in torch's
own order, because its circular imports work in no other. Even so, `torch.compile` and
`torch.Generator()` stay broken, so test any new use of torch in a real rank.
"""

import os
import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

FAILURE = "_LAUNCH_SERVER_LEAN_TORCH_FAILURE"  # the error that made a rank do so

# Each module, and the names that `torch/__init__.py` takes from it.
DEFERRED = {
    "torch.distributions": (),
    "torch.utils.data": (),
    "torch.optim": (),
    "torch.profiler": (),
    "torch.nn.intrinsic": (),
    "torch.nn.qat": (),
    "torch.nn.quantizable": (),
    "torch.nn.quantized": (),
    "torch.quantization": (),
    "torch.masked": (),
    "torch.export": (),
    "torch.func": ("vmap",),
    "torch._higher_order_ops": ("cond", "while_loop"),
    "torch._meta_registrations": (),
    "torch.compiler": (),
}
_GPU_OVERRIDES = "torch._native"  # newer versions import it only to replace some CUDA operators


def import_torch() -> None:
    """Import torch. This may raise any exception if a new torch changes its import order."""
    placeholders = {name: ModuleType(name) for name in DEFERRED}
    for name, placeholder in placeholders.items():
        for function in DEFERRED[name]:
            setattr(placeholder, function, partial(_call_real, placeholder, function))
    sys.modules.update(placeholders)
    sys.modules[_GPU_OVERRIDES] = ModuleType(_GPU_OVERRIDES)
    import_module("torch")
    del sys.modules[_GPU_OVERRIDES]
    for name, placeholder in placeholders.items():
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, placeholder)
        placeholder.__class__ = _Placeholder


def warnings() -> list[str]:
    """Return a warning for the log if the lean import failed and this rank restarted."""
    if (error := os.environ.get(FAILURE)) is None:
        return []
    return [f"All of torch was imported, which slows the start: its lean import raised {error}"]


class _Placeholder(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__path__", "__all__"):
            raise AttributeError(name)  # `inspect` asks every module for its `__file__`
        return getattr(_real(self), name)


def _real(placeholder: ModuleType) -> ModuleType:
    pending = [name for name in DEFERRED if isinstance(sys.modules.get(name), _Placeholder)]
    for name in pending:
        parent, _, child = name.rpartition(".")
        del sys.modules[name], vars(sys.modules[parent])[child]
    for name in pending:
        import_module(name)
    return import_module(placeholder.__name__)


def _call_real(placeholder: ModuleType, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(_real(placeholder), name)(*args, **kwargs)
