"""The admin routes that load and unload LoRA adapters."""

from typing import Annotated, ClassVar

from pydantic import Field

from server.frontend.adapters import Adapters
from server.frontend.frontends import DEFAULT_NAME
from server.http.bodies.schemas import Body, ModelName, Unsupported, example
from server.http.context import ServerContext
from server.http.protocols.admin import AdminReply, ModelPath, admin_error, run_to_completion

# A name has no colon, because BASE:NAME selects the adapter of one of several models.
_AdapterName = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f:]+$")]


class UnloadAdapterRequest(Body):
    model_config = example(lora_name="sql")

    lora_name: _AdapterName
    model: ModelName = None


class LoadAdapterRequest(UnloadAdapterRequest):
    model_config = example(lora_name="sql", lora_path="/adapters/sql")

    lora_path: ModelPath
    load_inplace: bool = Field(default=False, description="Replace any adapter of this name.")

    unsupported: ClassVar[Unsupported] = {"pinned": (False,)}


async def load_lora_adapter(context: ServerContext, request: LoadAdapterRequest) -> AdminReply:
    """Read and verify an adapter. Running requests are not interrupted."""
    if request.lora_name in (*context.frontends.base_names, DEFAULT_NAME):
        raise admin_error("That is the name of a model. Give the adapter another name.")
    adapters = _adapters(context, request.model)
    load = adapters.load(request.lora_name, request.lora_path, in_place=request.load_inplace)
    await run_to_completion(load)
    return AdminReply(True, "The adapter has been loaded.")


async def unload_lora_adapter(context: ServerContext, request: UnloadAdapterRequest) -> AdminReply:
    """Refuse new requests for an adapter, and free it once the running ones have finished."""
    unload = _adapters(context, request.model).unload(request.lora_name)
    await run_to_completion(unload)
    return AdminReply(True, "The adapter has been unloaded.")


def _adapters(context: ServerContext, model: str | None) -> Adapters:
    if (adapters := context.frontends.pick(model).lifecycle.adapters) is None:
        raise admin_error("This model has no slots for adapters. Give it --enable-lora.")
    return adapters
