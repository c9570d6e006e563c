"""The routes that act on the server: abort, flush, update, release and resume."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import Annotated, ClassVar, Literal, TypeVar

from msgspec import Struct
from pydantic import Field

from server.errors import LaunchError
from server.frontend.errors import InvalidRequestError
from server.frontend.lifecycle import ALL_MEMORY, Lifecycle, MemoryParts, ModelLifecycle
from server.http.bodies.schemas import Body, Items, ModelName, Unsupported, example
from server.http.context import ServerContext
from server.http.errors import ApiError

_Result = TypeVar("_Result")

ModelPath = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f]+$")]
VersionName = Annotated[str, Field(min_length=1, max_length=256)]
OneOrAll = Annotated[str | None, Field(description="One of several models; all if not given.")]
VersionNumber = Annotated[int, Field(ge=0, lt=2**63)]
_ONLY_GRAPHS = "Nothing has changed: the graphs are released and resumed with kv_cache."
_WHEN_UPDATED = {
    "sleeping": "will be loaded on resume",
    **dict.fromkeys(("unloaded", "failed"), "will be loaded for the next request"),
}


class AbortRequest(Body):
    model_config = example(rid="my-request")

    rid: str = ""
    abort_all: bool = Field(default=False, description="Needs the admin key, if there is one.")
    model: OneOrAll = None


class FlushCacheRequest(Body):
    model_config = example()

    model: OneOrAll = None


class UpdateWeightsRequest(Body):
    model_config = example(model_path="HuggingFaceTB/SmolLM2-135M-Instruct")

    model_path: ModelPath
    weight_version: VersionName | VersionNumber | None = Field(
        default=None, description="Names the new weights in replies. By default, it counts up."
    )
    abort_all_requests: bool = Field(
        default=False, description="Abort the running requests instead of waiting for them."
    )
    model: ModelName = None

    unsupported: ClassVar[Unsupported] = {"load_format": ("auto",), "flush_cache": (True,)}


class MemoryRequest(Body):
    model_config = example()

    model: OneOrAll = None

    tags: Items[Literal["weights", "kv_cache", "cuda_graph"]] = Field(
        default=[], description="By default, all. The graphs always go with kv_cache."
    )

    @property
    def parts(self) -> MemoryParts:
        return frozenset(part for part in ALL_MEMORY if part in self.tags or not self.tags)


class AdminReply(Struct):
    success: bool
    message: str


class UpdateWeightsReply(AdminReply):
    weight_version: str
    commit: str | None  # of a hub model
    fingerprint: str


async def abort_request(
    context: ServerContext, request: AbortRequest, has_admin_key: bool
) -> AdminReply:
    """Abort one request or all of them. Each replies with what it has generated so far."""
    if not request.rid and not request.abort_all:
        raise InvalidRequestError("rid", "Give rid, or set abort_all.")
    if request.abort_all and context.options.admin_api_key is not None and not has_admin_key:
        message = "abort_all needs the admin key: send `Authorization: Bearer KEY` or `x-api-key`."
        raise ApiError(401, message, "abort_all")
    for frontend in context.frontends.pick_or_all(request.model):
        frontend.abort(None if request.abort_all else request.rid, "Aborted by /abort_request.")
    return AdminReply(True, "Every matching request has been aborted.")


async def flush_cache(
    context: ServerContext, request: FlushCacheRequest, model: str | None = None
) -> AdminReply:
    """Empty the prefix cache of one model or of all. Running requests are not interrupted."""
    frontends = context.frontends.pick_or_all(request.model or model)
    warnings = {await frontend.lifecycle.flush_cache() for frontend in frontends}
    return AdminReply(
        True, " ".join(["The prefix cache has been flushed.", *filter(None, warnings)])
    )


async def update_weights_from_disk(
    context: ServerContext, request: UpdateWeightsRequest
) -> UpdateWeightsReply:
    """Replace the weights with another checkpoint of the same model config, without a restart."""
    frontend = context.frontends.pick(request.model)
    version = None if request.weight_version is None else str(request.weight_version)
    abort_all = partial(frontend.abort, None, "Aborted for an update of the weights.")
    on_pause = abort_all if request.abort_all_requests else lambda: None
    update = frontend.lifecycle.update_weights(request.model_path, version, on_pause)
    loaded = await run_to_completion(update)
    message = f"The weights {_WHEN_UPDATED.get(loaded.status, 'have been updated')}."
    return UpdateWeightsReply(
        True, message, loaded.weight_version, loaded.commit, loaded.fingerprint
    )


async def release_memory_occupation(context: ServerContext, request: MemoryRequest) -> AdminReply:
    """Release the memory of the weights, the KV pool or both."""
    await run_to_completion(_one_or_all(context, request.model).sleep(request.parts))
    return AdminReply(True, "The memory has been released." if request.parts else _ONLY_GRAPHS)


async def resume_memory_occupation(context: ServerContext, request: MemoryRequest) -> AdminReply:
    """Load and verify the model again after a release."""
    await run_to_completion(_one_or_all(context, request.model).wake(request.parts))
    frontends = context.frontends.pick_or_all(request.model)
    if not request.parts:
        return AdminReply(True, _ONLY_GRAPHS)
    if any(frontend.lifecycle.status == "sleeping" for frontend in frontends):
        message = "The memory has been resumed, but the model still needs its weights or KV pool."
        return AdminReply(True, message)
    return AdminReply(True, "The model is verified and serving.")


def admin_error(message: str) -> ApiError:
    # SGLang's clients read these two keys, and OpenAI's read `error`.
    return ApiError(400, message, extra_keys={"success": False, "message": message})


async def run_to_completion(operation: Awaitable[_Result]) -> _Result:
    """Finish an operation even if the client disconnects, so that no weights are half written."""
    if isinstance(result := await asyncio.shield(_catch_refusal(operation)), LaunchError):
        raise admin_error(str(result))
    return result


async def _catch_refusal(operation: Awaitable[_Result]) -> _Result | LaunchError:
    """Return a refusal instead of raising it, which asyncio would log if the client has left."""
    try:
        return await operation
    except LaunchError as refusal:
        return LaunchError(str(refusal))  # The original's traceback would keep its frames alive.


def _one_or_all(context: ServerContext, model: str | None) -> Lifecycle | ModelLifecycle:
    return context.lifecycle if model is None else context.frontends.pick(model).lifecycle
