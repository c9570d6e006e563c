"""Turns requests into the engine's inputs: validated token ids, sampling values and grammars."""

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from server.core.protocol import END_THINK, Grammar, PromptImage, Sampling, ThinkingBudget
from server.frontend import limits
from server.frontend.errors import InvalidRequestError, overflow_message
from server.frontend.grammar.constraint import Constraint
from server.frontend.grammar.limits import CHARS as GRAMMAR_CHARS
from server.frontend.lifecycle import ServedModel
from server.frontend.offload import TimeSlicer
from server.frontend.request import Chat, GenerationRequest, ImageSource, Pair, SamplingParams
from server.frontend.tokenization import AsyncTokenizer, attribute_errors, check_token_ids

if TYPE_CHECKING:
    from server.frontend.images.loader import PlacedImage
    from server.frontend.parsers.reply import ReplyFormat

_MAX_TEMPERATURE = 1e6  # samples as uniformly as any higher value, and is finite in float32
_NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class TokenizedRequest(Struct):
    model: ServedModel  # the snapshot from which all the other fields were derived
    request: GenerationRequest
    prompt: "array[int]"  # a tenth of the size of a list
    echo: str
    reply_format: "ReplyFormat | None"  # None if the reply is plain text
    sampling: Sampling
    thinking_budget: ThinkingBudget | None = None
    grammar: Grammar | None = None
    images: tuple[PromptImage, ...] = ()


async def tokenize_requests(
    requests: Sequence[GenerationRequest], model: ServedModel, tokenizer: AsyncTokenizer
) -> list[TokenizedRequest]:
    """Tokenize and validate a batch against one model snapshot, and compile its grammars."""
    if model.task and not model.generates and not all(request.pooling for request in requests):
        route = "/v1/embeddings" if model.task.kind == "embed" else "/v1/rerank"
        raise InvalidRequestError(None, f"This model does not generate text. Use {route}.")
    entries = sum(request.params.n * _sampling_entries(request.params) for request in requests)
    what = "logit biases, stop token ids and stop string characters, over all its sequences"
    limits.check(entries, limits.SAMPLING_ENTRIES, what, None)
    batch: list[TokenizedRequest] = []
    placed: list[tuple[Sequence[PlacedImage], int]] = []  # each prompt's images, and its `n`
    prompt_tokens, slicer = 0, TimeSlicer()
    for index, original in enumerate(requests):
        with attribute_errors(original.prompt_param, index if len(requests) > 1 else None):
            request, prompt, images, reply_format = await _encode(original, model, tokenizer)
            _check_prompt(request, prompt, model)
            echo = await _echo(request, prompt, tokenizer) if request.echo else ""
            # Resolve shared parameters only once, because logit_bias can be large.
            is_shared = batch and batch[-1].request.params is request.params
            sampling = batch[-1].sampling if is_shared else _sampling(request, model)
            request, budget = await _thinking_budget(request, prompt, reply_format, tokenizer)
        prompt_tokens += request.params.n * len(prompt)
        what = "prompt tokens, with each prompt counted n times"
        limits.check(prompt_tokens, limits.PROMPT_TOKENS, what, request.prompt_param)
        placed.append((images, request.params.n))
        token_ids = array("i", prompt)
        batch.append(
            TokenizedRequest(model, request, token_ids, echo, reply_format, sampling, budget)
        )
        await slicer.yield_if_due()
    _set_output_lengths(batch, model.context_length)
    if any(images for images, _ in placed):
        with attribute_errors(requests[0].prompt_param):
            decoded = await tokenizer.decode_images(placed)
        for tokenized, prompt_images in zip(batch, decoded, strict=True):
            tokenized.images = prompt_images
    await _compile_grammars(batch, model)
    return batch


async def _compile_grammars(batch: Sequence[TokenizedRequest], model: ServedModel) -> None:
    """Compile the distinct constraints in turn, so that a batch occupies only one thread."""
    constraints = [tokenized.request.params.constraint for tokenized in batch]
    sequences: Counter[Constraint] = Counter()
    for tokenized, constraint in zip(batch, constraints, strict=True):
        if constraint:
            sequences[constraint] += tokenized.request.params.n
    if not (distinct := list(sequences)):
        return
    param, tokenizer, vocab_size = distinct[0].param, model.tokenizer, model.vocab_size
    size = sum(constraint.num_chars for constraint in distinct)
    limits.check(size, GRAMMAR_CHARS, "characters of grammars", param, "Shorten them")
    has_end = any(0 <= end < vocab_size for end in tokenizer.end_token_ids)
    if not (tokenizer.has_vocabulary and has_end):
        raise InvalidRequestError(param, f"{param} needs a tokenizer with an end token.")
    grammars = {
        key: await model.engine.compile(key, tokenizer, vocab_size, sequences[key])
        for key in distinct
    }
    for tokenized, constraint in zip(batch, constraints, strict=True):
        tokenized.grammar = grammars[constraint] if constraint else None


def _sampling_entries(params: SamplingParams) -> int:
    return len(params.logit_bias) + len(params.stop_token_ids) + sum(map(len, params.stop))


async def _encode(
    request: GenerationRequest, model: ServedModel, tokenizer: AsyncTokenizer
) -> tuple[GenerationRequest, list[int], list["PlacedImage"], "ReplyFormat | None"]:
    """Encode and truncate the prompt. Return the request too, as tools can add a constraint."""
    source, params, keep = request.prompt, request.params, request.keep_last_tokens
    reply_format = None
    sources: Sequence[ImageSource | None] = request.images
    if isinstance(source, Chat):
        source = await fit_chat(source, params, tokenizer)
        rendered = await tokenizer.render(source)
        if plan := await tokenizer.plan_reply(source, rendered, params.constraint):
            reply_format = plan.reply_format
            rendered = structs.replace(rendered, text=rendered.text + plan.prompt_suffix)
            if plan.constraint is not params.constraint:
                params = structs.replace(params, constraint=plan.constraint)
                request = structs.replace(request, params=params)
        prompt = await tokenizer.encode_prompt(rendered, will_truncate=keep is not None)
        sources = rendered.images
    elif isinstance(source, str | Pair):
        prompt = await tokenizer.encode_prompt(source, will_truncate=keep is not None)
    else:
        prompt = source
    prompt, images = await tokenizer.expand_images(prompt, sources)
    # A classifier scores the last token that is not padding.
    while model.task and len(prompt) > 1 and prompt[-1] == model.task.pad_token_id:
        prompt.pop()
    if keep == -1:
        keep = max(1, model.context_length - _reserved_length(params))
    if keep is not None and len(prompt) > keep:
        cut = len(prompt) - keep
        # An image that the cut would split is dropped whole.
        cut = max([cut, *(image.stop for image in images if image.start < cut)])
        prompt = prompt[cut:]
        images = [image._replace(start=image.start - cut) for image in images if image.start >= cut]
        request = structs.replace(request, prompt=prompt)  # Echo only the tokens that are kept.
    return request, prompt, images, reply_format


async def fit_chat(chat: Chat, params: SamplingParams, tokenizer: AsyncTokenizer) -> Chat:
    """If the chat allows it, drop as few of its oldest turns as leave room for the reply."""
    if not chat.may_drop_turns:
        return chat
    context, wanted = tokenizer.context_length, params.max_new_tokens
    reply_tokens = context // 8 if wanted is None else min(wanted, context // 2)
    roles = [message["role"] for message in chat.messages]
    # A cut before a tool's result would separate it from its call.
    starts = [index for index, role in enumerate(roles) if role in ("user", "assistant")]
    low, high, probe = 0, len(starts) - 1, 0  # Most chats fit, so try the whole one first.
    while low < high:
        length = await tokenizer.count_tokens(_drop_turns(chat, starts[probe]) if probe else chat)
        low, high = (low, probe) if length + reply_tokens <= context else (probe + 1, high)
        probe = (low + high) // 2
    return _drop_turns(chat, starts[low]) if low else chat


def _drop_turns(chat: Chat, start: int) -> Chat:
    """Drop the messages before `start`, except system messages and the task that is under way."""
    roles = [message["role"] for message in chat.messages[: start + 1]]
    task = max((index for index, role in enumerate(roles) if role == "user"), default=None)
    kept = [
        message
        for index, message in enumerate(chat.messages)
        if index >= start or index == task or message["role"] == "system"
    ]
    return structs.replace(chat, messages=kept)


async def _thinking_budget(
    request: GenerationRequest,
    prompt: list[int],
    reply_format: "ReplyFormat | None",
    tokenizer: AsyncTokenizer,
) -> tuple[GenerationRequest, ThinkingBudget | None]:
    """Prepare the budget. Return the request too, as a plain prompt's grammar must wait for it."""
    params = request.params
    if params.max_thinking_tokens is None:
        return request, None
    max_length = min(tokenizer.context_length, params.max_new_tokens or tokenizer.context_length)
    max_tokens = min(params.max_thinking_tokens, max_length)
    if reply_format is not None:
        if reply_format.reasoning == "none" or max_tokens == max_length:
            return request, None
        is_open = reply_format.reasoning == "begun"
        return request, await tokenizer.thinking_budget(max_tokens, prompt, is_open)
    if isinstance(request.prompt, Chat):  # Its template has no reasoning.
        return request, None
    budget = await tokenizer.thinking_budget(max_tokens, prompt, None)
    if params.constraint is None:
        return request, budget
    if budget is None or not budget.is_open:
        return request, None
    constraint = structs.replace(params.constraint, reasoning_end=END_THINK)
    return structs.replace(request, params=structs.replace(params, constraint=constraint)), budget


def _check_prompt(request: GenerationRequest, prompt: list[int], model: ServedModel) -> None:
    param, context = request.prompt_param, model.context_length
    if not prompt:
        raise InvalidRequestError(param, f"The prompt in {param} is empty.")
    if len(prompt) > (longest := context - (request.params.max_new_tokens != 0)):
        excess = f"{len(prompt)} tokens > {longest} maximum"  # Claude Code parses these numbers.
        raise InvalidRequestError(param, overflow_message(context, excess))
    check_token_ids(param, prompt, model.vocab_size)
    check_token_ids("token_ids_logprob", request.token_ids_logprob, model.vocab_size)
    if (request.prompt_logprobs_from or 0) > len(prompt):
        raise InvalidRequestError(
            "logprob_start_len", f"logprob_start_len is past the prompt's {len(prompt)} tokens."
        )


async def _echo(request: GenerationRequest, prompt: list[int], tokenizer: AsyncTokenizer) -> str:
    if isinstance(request.prompt, str):
        return request.prompt
    return await tokenizer.decode(prompt, skip_special_tokens=request.params.skip_special_tokens)


def _set_output_lengths(batch: Sequence[TokenizedRequest], context_length: int) -> None:
    """Set each `max_new_tokens`. Requests without one share what is left of the batch's limits."""
    tokens = logprobs = unbounded_sequences = unbounded_logprobs = 0
    for tokenized in batch:
        request, params = tokenized.request, tokenized.request.params
        logprobs_per_token = 0
        if request.logprobs is not None:
            logprobs_per_token = params.n * (1 + request.logprobs + len(request.token_ids_logprob))
        if request.prompt_logprobs_from is not None:
            logprobs += logprobs_per_token * (len(tokenized.prompt) - request.prompt_logprobs_from)
        if params.max_new_tokens is None:
            unbounded_sequences += params.n
            unbounded_logprobs += logprobs_per_token
        length = min(_reserved_length(params), context_length - len(tokenized.prompt))
        tokens += params.n * length
        logprobs += logprobs_per_token * length
    remedy = "Split it, or ask for fewer tokens"
    limits.check(tokens, limits.OUTPUT_TOKENS, "output tokens, in all its sequences", None, remedy)
    what = "logprobs, which is sequences x tokens x (1 + alternatives)"
    limits.check(logprobs, limits.LOGPROBS, what, None, f"{remedy} or alternatives")

    spare = (limits.OUTPUT_TOKENS - tokens) // max(1, unbounded_sequences)
    if unbounded_logprobs:
        spare = min(spare, (limits.LOGPROBS - logprobs) // unbounded_logprobs)
    for tokenized in batch:
        params = tokenized.request.params
        wanted = _reserved_length(params) + (spare if params.max_new_tokens is None else 0)
        length = min(wanted, context_length - len(tokenized.prompt))
        lengths = {"max_new_tokens": length, "min_new_tokens": min(params.min_new_tokens, length)}
        tokenized.sampling = structs.replace(tokenized.sampling, **lengths)


def _reserved_length(params: SamplingParams) -> int:
    """Return the number of output tokens that must be reserved for a request."""
    return max(1, params.min_new_tokens) if params.max_new_tokens is None else params.max_new_tokens


def _sampling(request: GenerationRequest, model: ServedModel) -> Sampling:
    """Resolve the sampling values, except the lengths and the seed, which vary by sequence."""
    params, tokenizer, vocab_size = request.params, model.tokenizer, model.vocab_size
    if params.stop and not tokenizer.has_vocabulary:
        raise InvalidRequestError("stop", "This server has no tokenizer. Use stop_token_ids.")
    check_token_ids("logit_bias", params.logit_bias, vocab_size)
    check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
    stop_ids = set(params.stop_token_ids)
    if not params.ignore_eos or params.constraint:  # No token can follow the end of a grammar.
        turn_ends = tokenizer.turn_end_ids if isinstance(request.prompt, Chat) else ()
        end_ids = (*tokenizer.end_token_ids, *turn_ends)
        stop_ids.update(token_id for token_id in end_ids if 0 <= token_id < vocab_size)

    values = _NEUTRAL | dict(tokenizer.sampling_defaults)
    values |= {name: value for name in values if (value := getattr(params, name)) is not None}
    is_greedy = values["top_p"] == 0  # Only the most likely token is left.
    return Sampling(
        temperature=0.0 if is_greedy else min(values["temperature"], _MAX_TEMPERATURE),
        top_p=values["top_p"] or 1.0,
        top_k=int(min(values["top_k"], vocab_size)),
        min_p=values["min_p"],
        frequency_penalty=values["frequency_penalty"],
        presence_penalty=values["presence_penalty"],
        repetition_penalty=values["repetition_penalty"],
        stop_token_ids=tuple(sorted(stop_ids)),
        logit_bias=tuple(params.logit_bias.items()),
    )
