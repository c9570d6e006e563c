"""Routes that act on the server. The gateway has checked the key that each needs."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Annotated, ClassVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from server.errors import LaunchError
from server.frontend.errors import InvalidRequestError
from server.frontend.frontends import Frontends
from server.frontend.lifecycle import Lifecycle, ModelLifecycle
from server.http.bodies.responses import JsonResponse
from server.http.bodies.schemas import Body, LaxBool, ModelName, Unsupported, example
from server.http.errors import ApiError, ErrorDetail
from server.http.openapi import replies

_VersionName = Annotated[str, Field(min_length=1, max_length=256)]
_OneOrAll = Annotated[str | None, Field(description="One of several models; all if not given.")]
_VersionNumber = Annotated[int, Field(ge=0, lt=2**63)]
_WHEN_UPDATED = {
    "sleeping": "will be loaded on resume",
    **dict.fromkeys(("unloaded", "failed"), "will be loaded for the next request"),
}


class AbortRequest(Body):
    model_config = example(rid="my-request")

    rid: str = ""
    abort_all: bool = False
    model: _OneOrAll = None


class UpdateWeightsRequest(Body):
    model_config = example(model_path="HuggingFaceTB/SmolLM2-135M-Instruct")

    model_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f]+$")
    weight_version: _VersionName | _VersionNumber | None = Field(
        default=None, description="The new weights' name in replies. Without it, they count up."
    )
    abort_all_requests: LaxBool = Field(
        default=False, description="End the running requests, and do not wait for them."
    )
    model: ModelName = None

    unsupported: ClassVar[Unsupported] = {"load_format": ("auto",), "flush_cache": (True,)}


class MemoryRequest(Body):
    """Weights and KV pool go and come back together."""

    model_config = example()

    model: _OneOrAll = None

    unsupported: ClassVar[Unsupported] = {
        "tags": ([], ["weights", "kv_cache"], ["kv_cache", "weights"])
    }


class _Named(Struct):
    model: str


class Outcome(Struct):
    success: bool
    message: str
    error: ErrorDetail | UnsetType = UNSET  # With a refusal, which has both SGLang's keys and ours.


def add_routes(router: APIRouter, frontends: Frontends) -> None:
    def one_or_all(request: MemoryRequest) -> Lifecycle | ModelLifecycle:
        name = request.model
        return frontends.lifecycle if name is None else frontends.pick(name).lifecycle

    @router.post("/abort_request", tags=["Control"])
    @replies(Outcome)
    async def abort_request(request: AbortRequest) -> Response:
        """End a request, or all of them. Each answers with what it has so far."""
        if not request.rid and not request.abort_all:
            raise InvalidRequestError("rid", "Give rid, or set abort_all.")
        for frontend in frontends.pick_or_all(request.model):
            frontend.abort(None if request.abort_all else request.rid, "Aborted by /abort_request.")
        return JsonResponse(Outcome(True, "Every matching request has been aborted."))

    @router.get("/flush_cache", include_in_schema=False)
    @router.post("/flush_cache", tags=["Control"])
    @replies(Outcome)
    async def flush_cache(request: Request, model: str | None = None) -> Response:
        """Forget every cached prefix, of one model or of all. Running requests go on."""
        with suppress(
            msgspec.DecodeError, UnicodeDecodeError, RecursionError
        ):  # Released servers took any body.
            model = msgspec.json.decode(await request.body(), type=_Named).model
        for frontend in frontends.pick_or_all(model):
            await frontend.lifecycle.flush_cache()
        return JsonResponse(Outcome(True, "The prefix cache has been flushed."))

    @router.post("/update_weights_from_disk", tags=["Admin"])
    @replies(Outcome)
    async def update_weights_from_disk(request: UpdateWeightsRequest) -> Response:
        """Swap in another checkpoint of the same model config, with no restart."""
        frontend = frontends.pick(request.model)
        lifecycle = frontend.lifecycle

        def on_pause() -> None:
            if request.abort_all_requests:
                frontend.abort(None, "Aborted for an update of the weights.")

        version = None if request.weight_version is None else str(request.weight_version)
        update = lifecycle.update_weights(request.model_path, version, on_pause)
        done = _WHEN_UPDATED.get(lifecycle.status, "have been updated")
        return await run_to_completion(update, f"The weights {done}.")

    @router.post("/release_memory_occupation", tags=["Admin"])
    @replies(Outcome)
    async def release_memory_occupation(request: MemoryRequest) -> Response:
        """Give back the memory of the weights and the KV pool."""
        return await run_to_completion(one_or_all(request).sleep(), "The memory has been released.")

    @router.post("/resume_memory_occupation", tags=["Admin"])
    @replies(Outcome)
    async def resume_memory_occupation(request: MemoryRequest) -> Response:
        """Load and verify the model again."""
        return await run_to_completion(
            one_or_all(request).wake(), "The model is verified and serving."
        )


async def run_to_completion(operation: Awaitable[None], success: str) -> Response:
    async def run() -> Response:
        try:
            await operation
        except LaunchError as refusal:
            error = ApiError(400, str(refusal)).reply.error
            return JsonResponse(Outcome(False, error.message, error), 400)
        return JsonResponse(Outcome(True, success))

    # A client that hangs up must not leave the weights half written.
    return await asyncio.shield(run())
