"""Routes that only read: the model, the settings and the tokenizer."""

import time
from typing import Any

from fastapi import APIRouter, Response
from msgspec import Struct
from pydantic import Field

from server.http import limits
from server.http.errors import ApiError, BadRequestError
from server.http.openapi import replies
from server.http.orders import check_token_ids, run_sized
from server.http.responses import JsonResponse
from server.http.schemas import Body, TokenIds, example
from server.lifecycle import HttpOptions, Lifecycle, ServedModel


class TokenizeRequest(Body):
    model_config = example(prompt="Hello, world")

    prompt: str = Field(max_length=limits.TOKENIZE_CHARS)
    add_special_tokens: bool = True
    model: str | None = None


class DetokenizeRequest(Body):
    model_config = example(tokens=[40, 41, 42])

    tokens: TokenIds = Field(max_length=limits.DETOKENIZE_TOKENS)
    skip_special_tokens: bool = False
    model: str | None = None


class TokenizeReply(Struct):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeReply(Struct):
    text: str


class ModelCard(Struct):
    id: str
    created: int
    max_model_len: int
    object: str = "model"
    owned_by: str = "launch-server"


class ModelList(Struct):
    data: list[ModelCard]
    object: str = "list"


def add_routes(router: APIRouter, lifecycle: Lifecycle, options: HttpOptions) -> None:
    created = int(time.time())

    async def known_model() -> ServedModel:
        """These routes need no weights, so they answer during sleep too."""
        return lifecycle.current_model or await lifecycle.model()

    async def model_with_tokenizer(param: str) -> ServedModel:
        model = await known_model()
        if not model.tokenizer.has_vocabulary:
            raise BadRequestError(param, "This server has no tokenizer.")
        return model

    async def card() -> ModelCard:
        model = await known_model()
        return ModelCard(model.name, created, model.context_length)

    @router.get("/v1/models", tags=["OpenAI"])
    @replies(ModelList)
    async def list_models() -> Response:
        return JsonResponse(ModelList([await card()]))

    @router.get("/v1/models/{name:path}", include_in_schema=False)
    async def retrieve_model(name: str) -> Response:
        if (served := await card()).id != name:
            raise ApiError(404, f"The only model here is {served.id}.", "model")
        return JsonResponse(served)

    @router.get("/get_model_info", include_in_schema=False)
    @router.get("/model_info", tags=["Information"])
    @replies(dict[str, Any])
    async def model_info() -> Response:
        return JsonResponse(dict((await known_model()).info))

    @router.get("/get_server_info", include_in_schema=False)
    @router.get("/server_info", tags=["Information"])
    @replies(dict[str, Any])
    async def server_info() -> Response:
        """Every setting, with the keys masked."""
        return JsonResponse({**options.server_info, "version": options.version})

    @router.post("/tokenize", tags=["Information"])
    @replies(TokenizeReply)
    async def tokenize(request: TokenizeRequest) -> Response:
        model = await model_with_tokenizer("prompt")
        text, special = request.prompt, request.add_special_tokens
        tokens = await run_sized(
            len(text), lambda: model.tokenizer.encode(text, add_special_tokens=special)
        )
        return JsonResponse(TokenizeReply(tokens, len(tokens), model.context_length))

    @router.post("/detokenize", tags=["Information"])
    @replies(DetokenizeReply)
    async def detokenize(request: DetokenizeRequest) -> Response:
        model = await model_with_tokenizer("tokens")
        tokens, skip = request.tokens, request.skip_special_tokens
        check_token_ids("tokens", tokens, model.vocab_size)
        text = await run_sized(
            len(tokens), lambda: model.tokenizer.decode(tokens, skip_special_tokens=skip)
        )
        return JsonResponse(DetokenizeReply(text))
