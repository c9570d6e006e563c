"""The admin routes for trainers: pause generation, and send weights over a process group."""

from functools import partial
from typing import Annotated, ClassVar, Literal

from msgspec import Struct
from pydantic import Field

from server.core.buffer import ITEMSIZE
from server.frontend.errors import InvalidRequestError
from server.frontend.lifecycle import run_all
from server.frontend.training import DEFAULT_GROUP, FromFile, FromGroup, GroupOptions, SentTensor
from server.http.bodies.schemas import Body, Items, ModelName, Unsupported, example
from server.http.context import ServerContext
from server.http.protocols.admin import (
    AdminReply,
    OneOrAll,
    VersionName,
    VersionNumber,
    admin_error,
    run_to_completion,
)

MAX_SENT_TENSORS = 200_000  # in one call
_Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]+$")]
_Shape = Annotated[Items[Annotated[int, Field(ge=1, lt=2**31)]], Field(max_length=4)]


class ContinueRequest(Body):
    model_config = example()

    model: OneOrAll = None


class PauseRequest(ContinueRequest):
    mode: Literal["abort", "wait"] = Field(
        default="abort", description="Abort the running requests, or wait for them to finish."
    )


class GroupRequest(Body):
    model_config = example(group_name=DEFAULT_GROUP)

    group_name: _Name = DEFAULT_GROUP
    model: ModelName = None


class InitGroupRequest(GroupRequest):
    model_config = example(
        master_address="127.0.0.1", master_port=29500, rank_offset=1, world_size=2, backend="gloo"
    )

    master_address: _Name
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(
        ge=1, description="The group rank of this server's first rank. The sender is rank 0."
    )
    world_size: int = Field(ge=2, le=2**16)
    backend: Literal["nccl", "gloo"] = "nccl"


class SentWeightsRequest(Body):
    weight_version: VersionName | VersionNumber | None = Field(
        default=None, description="Names the new weights in replies. By default, it counts up."
    )
    abort_all_requests: bool = Field(
        default=False, description="Abort the running requests instead of waiting for them."
    )
    flush_cache: bool = Field(default=True, description="The prefix cache is flushed either way.")
    model: ModelName = None

    unsupported: ClassVar[Unsupported] = {"load_format": (), "torch_empty_cache": (False,)}


class DistributedUpdateRequest(SentWeightsRequest):
    model_config = example(names=["model.norm.weight"], dtypes=["bfloat16"], shapes=[[576]])

    names: Annotated[Items[_Name], Field(min_length=1, max_length=MAX_SENT_TENSORS)]
    dtypes: Items[_Name]
    shapes: Items[_Shape]
    group_name: _Name = DEFAULT_GROUP


class SentWeightsReply(AdminReply):
    weight_version: str


class WeightVersionReply(Struct):
    weight_version: str


async def pause_generation(context: ServerContext, request: PauseRequest) -> AdminReply:
    """Hold new requests until /continue_generation, and end the running ones."""
    for frontend in context.frontends.pick_or_all(request.model):
        abort_all = partial(frontend.abort, None, "Aborted by /pause_generation.")
        on_pause = abort_all if request.mode == "abort" else lambda: None
        await run_to_completion(frontend.lifecycle.trainer.pause(on_pause))
    return AdminReply(True, "Generation has been paused.")


async def continue_generation(context: ServerContext, request: ContinueRequest) -> AdminReply:
    """Verify the weights that were sent during the pause, and serve the held requests."""
    frontends = context.frontends.pick_or_all(request.model)
    await run_to_completion(
        run_all(frontend.lifecycle.trainer.continue_generation() for frontend in frontends)
    )
    return AdminReply(True, "Generation has been continued.")


async def get_weight_version(
    context: ServerContext, model: str | None = None
) -> WeightVersionReply:
    """Return the name of the newest weights that the model has been given."""
    return WeightVersionReply(context.frontends.pick(model).lifecycle.engine.weight_version)


async def init_weights_update_group(
    context: ServerContext, request: InitGroupRequest
) -> AdminReply:
    """Have every rank join a trainer's process group."""
    options = GroupOptions(
        name=request.group_name,
        backend=request.backend,
        master_address=request.master_address,
        master_port=request.master_port,
        rank_offset=request.rank_offset,
        world_size=request.world_size,
    )
    trainer = context.frontends.pick(request.model).lifecycle.trainer
    await run_to_completion(trainer.join_group(options))
    return AdminReply(True, "The ranks have joined the group.")


async def destroy_weights_update_group(context: ServerContext, request: GroupRequest) -> AdminReply:
    """Have every rank leave a trainer's process group."""
    trainer = context.frontends.pick(request.model).lifecycle.trainer
    await run_to_completion(trainer.leave_group(request.group_name))
    return AdminReply(True, "The ranks have left the group.")


async def update_weights_from_distributed(
    context: ServerContext, request: DistributedUpdateRequest
) -> SentWeightsReply:
    """Receive the tensors that rank 0 of the group broadcasts, and write them in place."""
    if not len(request.names) == len(request.dtypes) == len(request.shapes):
        raise InvalidRequestError("names", "names, dtypes and shapes must be equally long.")
    described = zip(request.names, request.dtypes, request.shapes, strict=True)
    tensors = [describe_tensor(*description) for description in described]
    return await send_weights(context, request, tensors, FromGroup(request.group_name))


async def update_weights_from_tensor(context: ServerContext) -> AdminReply:
    """Refuse, since SGLang's clients send a pickle here, which could run any code."""
    raise admin_error(
        "This route takes a pickle, which this server never loads. Use /init_weights_update_group "
        "and /update_weights_from_distributed, or Engine.update_weights_from_tensor in Python."
    )


def describe_tensor(name: str, dtype: object, shape: "list[int] | tuple[int, ...]") -> SentTensor:
    if (dtype := str(dtype).removeprefix("torch.")) not in ITEMSIZE:
        raise InvalidRequestError("dtypes", f"{name} has the type {dtype!r}, which no weight has.")
    return SentTensor(name, dtype, tuple(shape) or (1,))


async def send_weights(
    context: ServerContext,
    request: SentWeightsRequest,
    tensors: list[SentTensor],
    source: FromGroup | FromFile,
) -> SentWeightsReply:
    frontend = context.frontends.pick(request.model)
    version = None if request.weight_version is None else str(request.weight_version)
    abort_all = partial(frontend.abort, None, "Aborted for an update of the weights.")
    on_pause = abort_all if request.abort_all_requests else lambda: None
    update = frontend.lifecycle.trainer.update(tensors, source, version, on_pause)
    message = await run_to_completion(update)
    return SentWeightsReply(True, message, frontend.lifecycle.engine.weight_version)
