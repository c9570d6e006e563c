"""`Engine.update_weights_from_tensor`: copies tensors to a file in memory, which the ranks map."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from launcher.lifecycle.service_thread import ServiceThread
from server.core.buffer import ITEMSIZE, memory_of
from server.errors import RequestError
from server.frontend.training import FromFile, SentTensor
from server.http.context import ServerContext
from server.http.protocols.training import SentWeightsRequest, send_weights
from server.http.routes import Handler
from server.memory_file import create_memory_file

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]


def update_weights(
    thread: ServiceThread, named_tensors: NamedTensors, body: Mapping[str, Any]
) -> Any:
    with _tensor_file(named_tensors) as (tensors, source):

        async def handle(context: ServerContext, request: SentWeightsRequest) -> object:
            return await send_weights(context, request, tensors, source)

        return thread.run(partial(thread.service.client.call_handler, Handler(handle), body))


@contextmanager
def _tensor_file(named_tensors: NamedTensors) -> Iterator[tuple[list[SentTensor], FromFile]]:
    """Copy the tensors one at a time, so that a generator need not hold all of them at once."""
    tensors = []
    with open(create_memory_file("weights"), "wb") as file:
        for name, value in _pairs(named_tensors):
            tensor, content = _describe(name, value)
            tensors.append(tensor)
            file.write(content)
            file.write(bytes(tensor.padded_nbytes - tensor.nbytes))
        if not tensors:
            raise RequestError("No tensor was given.")
        file.flush()
        yield tensors, FromFile(f"/proc/{os.getpid()}/fd/{file.fileno()}")


def _pairs(named_tensors: object) -> Iterator[tuple[object, Any]]:
    refusal = "Give the tensors with their names, as named_parameters() or state_dict() does."
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if not isinstance(pairs, Iterable):
        raise RequestError(refusal)
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise RequestError(refusal)
        yield pair[0], pair[1]


def _describe(name: object, value: Any) -> tuple[SentTensor, memoryview]:
    """Return the description and the bytes of a torch tensor or a NumPy array."""
    dtype = str(getattr(value, "dtype", "")).removeprefix("torch.")
    if not isinstance(name, str) or dtype not in ITEMSIZE or 0 in value.shape:
        raise RequestError(
            f"{name!r} must be the name of a tensor or an array that is not empty, and whose type "
            f"is one of {', '.join(ITEMSIZE)}."
        )
    tensor = SentTensor(name, dtype, tuple(value.shape) or (1,))
    if not hasattr(value, "detach"):
        return tensor, memoryview(value.tobytes())
    if hasattr(value, "full_tensor") or value.is_meta:
        raise RequestError(f"{name} is sharded, or has no data. Gather it with full_tensor().")
    return tensor, memory_of(value.detach().cpu().contiguous())
