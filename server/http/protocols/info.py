"""The read-only routes: the list of models, the settings and the tokenizer."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType, structs
from pydantic import Field

from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.lifecycle import ModelStatus
from server.http.bodies.encoding import lazy
from server.http.bodies.schemas import Body, Items, ModelName, TokenIds, example
from server.http.context import ServerContext
from server.http.errors import ApiError
from server.http.protocols.chat import ChatFields
from server.http.protocols.chat_messages import ChatMessage


class TokenizeRequest(ChatFields):
    model_config = example(prompt="Hello, world")

    prompt: str | None = None
    messages: Items[ChatMessage] | None = Field(
        default=None, min_length=1, max_length=limits.MESSAGES
    )
    add_special_tokens: bool = Field(default=True, description="Applies only to a prompt.")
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
    max_model_len: int | None  # None if the server has several models and has not read this one
    state: ModelStatus | UnsetType = UNSET  # only if models are loaded on demand
    parent: str | UnsetType = UNSET  # an adapter's base model
    root: str | UnsetType = UNSET  # an adapter's path
    object: str = "model"
    owned_by: str = "launch-server"


class ModelList(Struct):
    data: list[ModelCard]
    object: str = "list"


async def list_models(context: ServerContext) -> ModelList:
    return ModelList(list((await _model_cards(context)).values()))


async def retrieve_model(context: ServerContext, name: str) -> ModelCard:
    context.frontends.pick(name)  # This refuses an unknown name, unless any name means the model.
    if name not in (cards := await _model_cards(context)):
        raise ApiError(404, f"The only model here is {', or '.join(cards)}.", "model")
    return cards[name]


async def model_info(context: ServerContext, model: str | None = None) -> dict[str, Any]:
    return dict(await context.frontends.pick(model).model_info())


async def server_info(context: ServerContext) -> dict[str, Any]:
    """List every setting, with the API keys masked."""
    return {**context.options.server_info, "version": context.options.version}


async def tokenize(context: ServerContext, request: TokenizeRequest) -> TokenizeReply:
    tokenizer = await context.frontends.pick(request.model).tokenizer()
    if request.messages is not None and request.prompt is None:
        tokens = await tokenizer.tokenize_chat(request.to_chat(request.messages))
    elif request.prompt is not None and request.messages is None:
        add_special_tokens = request.add_special_tokens
        tokens = await tokenizer.tokenize(request.prompt, add_special_tokens=add_special_tokens)
    else:
        raise InvalidRequestError("prompt", "Give either prompt or messages.")
    return TokenizeReply(lazy(tokens, len(tokens)), len(tokens), tokenizer.context_length)


async def detokenize(context: ServerContext, request: DetokenizeRequest) -> DetokenizeReply:
    tokenizer = await context.frontends.pick(request.model).tokenizer()
    skip = request.skip_special_tokens
    return DetokenizeReply(await tokenizer.detokenize(request.tokens, skip_special_tokens=skip))


async def _model_cards(context: ServerContext) -> dict[str, ModelCard]:
    frontends, cards = context.frontends, {}
    if not frontends.has_several:
        await frontends.first.model_info()  # Wait for the first load, which sets max_model_len.
    for name in frontends.base_names:
        lifecycle = frontends.pick(name).lifecycle
        max_model_len = lifecycle.current_model.context_length if lifecycle.current_model else None
        state = lifecycle.status if context.options.on_demand else UNSET
        cards[name] = ModelCard(name, context.created_at, max_model_len, state)
    for base, frontend in frontends.by_name.items():
        adapters = frontend.lifecycle.adapters
        for adapter_name, adapter in adapters.by_name.items() if adapters else ():
            name = frontends.adapter_name(base, adapter_name)
            cards[name] = structs.replace(cards[base], id=name, parent=base, root=adapter.path)
    return cards
