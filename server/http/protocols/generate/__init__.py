"""SGLang's native API: `POST /generate`."""

from server.http.bodies.replies import PendingReply
from server.http.bodies.schemas import text_or_input_ids
from server.http.context import ServerContext
from server.http.protocols.generate.reply import GenerateFormatter, GenerateReply
from server.http.protocols.generate.request import GenerateRequest, generation_requests


async def generate(
    context: ServerContext, request: GenerateRequest
) -> PendingReply[GenerateReply | list[GenerateReply], GenerateReply]:
    """Continue one prompt or a batch, given as text or as token ids."""
    param, prompts, is_batch = text_or_input_ids(request.text, request.input_ids)
    requests = generation_requests(request, param, prompts, is_batch)
    formatter = GenerateFormatter(
        token_texts=request.return_text_in_logprobs,
        as_list=is_batch or requests[0].params.n > 1,
        incremental=context.options.incremental_streaming_output,
    )
    rid = request.rid if isinstance(request.rid, str) else None
    frontend = context.frontends.pick(request.model)
    return PendingReply(frontend, requests, formatter, rid, request.stream)
