"""OpenAI's Responses API: `POST /v1/responses` and `POST /v1/responses/input_tokens`."""

from msgspec import Struct

from server.frontend.inputs import fit_chat
from server.frontend.request import Chat
from server.frontend.tokenization import attribute_errors
from server.http.bodies.replies import PendingReply
from server.http.context import ServerContext
from server.http.protocols.blocks import NamedEvent
from server.http.protocols.responses.output import ResponseObject
from server.http.protocols.responses.reply import ResponsesFormatter
from server.http.protocols.responses.request import ResponsesRequest


class InputTokenCount(Struct, tag="response.input_tokens", tag_field="object"):
    input_tokens: int


async def responses(
    context: ServerContext, request: ResponsesRequest
) -> PendingReply[ResponseObject, NamedEvent]:
    """Answer a conversation. Nothing is stored, so each request must send its whole history."""
    return request.pending_reply(context, ResponsesFormatter(request))


async def input_tokens(context: ServerContext, request: ResponsesRequest) -> InputTokenCount:
    """Count the tokens of the prompt that /v1/responses would make from this body."""
    chat, params = request.generation.prompt, request.generation.params
    assert isinstance(chat, Chat)
    tokenizer = await context.frontends.pick(request.model).tokenizer()
    with attribute_errors(request.prompt_param):
        chat = await fit_chat(chat, params, tokenizer)
    return InputTokenCount(len(await tokenizer.tokenize_chat(chat)))
