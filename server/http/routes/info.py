"""Routes that only read: the model, the settings and the tokenizer."""

import time
from typing import Any

from fastapi import APIRouter, Response
from msgspec import UNSET, Struct, UnsetType, structs
from pydantic import Field

from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.frontends import Frontends
from server.frontend.lifecycle import ModelLifecycle, ModelStatus
from server.http.bodies.encoding import lazy
from server.http.bodies.responses import JsonResponse, LongJsonResponse
from server.http.bodies.schemas import Body, Items, ModelName, TokenIds, example
from server.http.errors import ApiError
from server.http.openapi import replies
from server.http.options import HttpOptions
from server.http.routes.chat_schemas import ChatFields, Message


class TokenizeRequest(ChatFields):
    model_config = example(prompt="Hello, world")

    prompt: str | None = None
    messages: Items[Message] | None = Field(default=None, min_length=1, max_length=limits.MESSAGES)
    add_special_tokens: bool = Field(default=True, description="For a prompt.")
    model: ModelName = None


class DetokenizeRequest(Body):
    model_config = example(tokens=[40, 41, 42])

    tokens: TokenIds = Field(max_length=limits.TEXT_TOKENS)
    skip_special_tokens: bool = False
    model: ModelName = None


class TokenizeReply(Struct):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeReply(Struct):
    text: str


class ModelCard(Struct):
    id: str
    created: int
    max_model_len: int | None  # None for one of several that has not been loaded of late
    state: ModelStatus | UnsetType = UNSET  # if models are loaded on demand
    parent: str | UnsetType = UNSET  # of an adapter: its base model
    root: str | UnsetType = UNSET  # and its path
    object: str = "model"
    owned_by: str = "launch-server"


class ModelList(Struct):
    data: list[ModelCard]
    object: str = "list"


def add_routes(router: APIRouter, frontends: Frontends, options: HttpOptions) -> None:
    created = int(time.time())

    def card(name: str, model: ModelLifecycle) -> ModelCard:
        context = model.current_model.context_length if model.current_model else None
        return ModelCard(name, created, context, model.status if options.on_demand else UNSET)

    async def cards() -> dict[str, ModelCard]:
        if not frontends.has_several:
            await frontends.first.known_model()
        served = {name: card(name, frontends.pick(name).lifecycle) for name in frontends.base_names}
        for base, frontend in frontends.by_name.items():
            adapters = frontend.lifecycle.adapters
            for own_name, adapter in adapters.by_name.items() if adapters else ():
                name = frontends.adapter_name(base, own_name)
                served[name] = structs.replace(
                    served[base], id=name, parent=base, root=adapter.path
                )
        return served

    @router.get("/v1/models", tags=["OpenAI"])
    @replies(ModelList)
    async def list_models() -> Response:
        return JsonResponse(ModelList(list((await cards()).values())))

    @router.get("/v1/models/{name:path}", include_in_schema=False)
    async def retrieve_model(name: str) -> Response:
        frontends.pick(name)
        if name not in (served := await cards()):
            raise ApiError(404, f"The only model here is {', or '.join(served)}.", "model")
        return JsonResponse(served[name])

    @router.get("/get_model_info", include_in_schema=False)
    @router.get("/model_info", tags=["Information"])
    @replies(dict[str, Any])
    async def model_info(model: str | None = None) -> Response:
        return JsonResponse(dict((await frontends.pick(model).known_model()).info))

    @router.get("/get_server_info", include_in_schema=False)
    @router.get("/server_info", tags=["Information"])
    @replies(dict[str, Any])
    async def server_info() -> Response:
        """Every setting, with the keys masked."""
        return JsonResponse({**options.server_info, "version": options.version})

    @router.post("/tokenize", tags=["Information"])
    @replies(TokenizeReply)
    async def tokenize(request: TokenizeRequest) -> Response:
        frontend = frontends.pick(request.model)
        model = await frontend.known_model()
        if request.messages is not None and request.prompt is None:
            tokens = await frontend.tokenize_chat(request.to_chat(request.messages))
        elif request.prompt is not None and request.messages is None:
            special = request.add_special_tokens
            tokens = await frontend.tokenize(request.prompt, add_special_tokens=special)
        else:
            raise InvalidRequestError("prompt", "Give either prompt or messages.")
        count = len(tokens)
        return LongJsonResponse(TokenizeReply(lazy(tokens, count), count, model.context_length))

    @router.post("/detokenize", tags=["Information"])
    @replies(DetokenizeReply)
    async def detokenize(request: DetokenizeRequest) -> Response:
        frontend, skip = frontends.pick(request.model), request.skip_special_tokens
        text = await frontend.detokenize(request.tokens, skip_special_tokens=skip)
        return JsonResponse(DetokenizeReply(text))
