"""From a request to the engine's terms: the prompt as token ids, checked against the model."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from server.core.protocol import Grammar, Sampling
from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.grammar.batch import compile_grammars
from server.frontend.lifecycle import ServedModel
from server.frontend.offload import Pacer, Workers
from server.frontend.request import Chat, GenerationRequest, Pair, SamplingParams
from server.frontend.text.errors import TextError
from server.frontend.tokenization import Tokenization, check_token_ids

if TYPE_CHECKING:
    from server.frontend.parsers.reply import ReplyFormat

_MAX_TEMPERATURE = 1e6  # as flat as any higher one, and finite in float32


class TokenizedRequest(Struct):
    request: GenerationRequest
    prompt: "array[int]"  # a tenth of the size of a list
    echo: str
    reply_format: "ReplyFormat | None"  # None for a reply that is all text
    sampling: Sampling
    grammar: Grammar | None = None


async def tokenize_requests(
    requests: Sequence[GenerationRequest], model: ServedModel, workers: Workers
) -> list[TokenizedRequest]:
    if model.task and not model.generates and not all(each.pooling for each in requests):
        route = "/v1/embeddings" if model.task.kind == "embed" else "/v1/rerank"
        raise InvalidRequestError(None, f"This model does not generate text. Use {route}.")
    entries = sum(each.params.n * _sampling_entries(each.params) for each in requests)
    what = "logit biases, stop token ids and stop string characters, over all its sequences"
    limits.check(entries, limits.SAMPLING_ENTRIES, what, None)
    tokenization, pacer = Tokenization(model, workers), Pacer()
    batch: list[TokenizedRequest] = []
    prompt_tokens = 0
    for index, given in enumerate(requests):
        with _blaming(given.prompt_param, index if len(requests) > 1 else None):
            request, prompt, reply_format = await _encode(given, model, tokenization)
            echo = await _check_prompt(request, prompt, model, tokenization)
            # Prompts that share their parameters share the result, however large logit_bias is.
            is_shared = batch and batch[-1].request.params is request.params
            sampling = batch[-1].sampling if is_shared else _sampling(request, model)
        prompt_tokens += request.params.n * len(prompt)
        what = "prompt tokens, with each prompt counted n times"
        limits.check(prompt_tokens, limits.PROMPT_TOKENS, what, request.prompt_param)
        batch.append(TokenizedRequest(request, array("i", prompt), echo, reply_format, sampling))
        await pacer.pause()
    _set_output_lengths(batch, model.context_length)
    grammars = await compile_grammars([each.request.params.constraint for each in batch], model)
    for each, grammar in zip(batch, grammars, strict=True):
        each.grammar = grammar
    return batch


def _sampling_entries(params: SamplingParams) -> int:
    return len(params.logit_bias) + len(params.stop_token_ids) + sum(map(len, params.stop))


@contextmanager
def _blaming(prompt_param: str, index: int | None) -> Iterator[None]:
    """In a batch, an error says which prompt it is about."""
    try:
        yield
    except (TextError, InvalidRequestError) as error:
        param = error.param if isinstance(error, InvalidRequestError) else prompt_param
        where = "" if index is None else f"{prompt_param}[{index}]: "
        raise InvalidRequestError(param, f"{where}{error}") from None


async def _encode(
    request: GenerationRequest, model: ServedModel, tokenization: Tokenization
) -> tuple[GenerationRequest, list[int], "ReplyFormat | None"]:
    """A chat's tools and reasoning can change the request's constraint."""
    given, params, keep = request.prompt, request.params, request.keep_last_tokens
    reply_format = None
    if isinstance(given, Chat):
        rendered = await tokenization.render(given)
        prompt = await tokenization.encode_prompt(rendered, will_truncate=keep is not None)
        reply_format, held = await tokenization.plan_reply(given, rendered, params.constraint)
        if held is not params.constraint:
            request = structs.replace(request, params=structs.replace(params, constraint=held))
    elif isinstance(given, str):
        prompt = await tokenization.encode_prompt(given, will_truncate=keep is not None)
    elif isinstance(given, Pair):
        prompt = await tokenization.encode_prompt(given, will_truncate=False)
    else:
        prompt = given
    while model.task and len(prompt) > 1 and prompt[-1] == model.task.pad_token_id:
        prompt.pop()
    if keep == -1:
        keep = max(1, model.context_length - _claimed_length(params))
    if keep is not None and len(prompt) > keep:
        prompt = prompt[-keep:]
        request = structs.replace(request, prompt=prompt)  # so that an echo is of what is kept
    return request, prompt, reply_format


async def _check_prompt(
    request: GenerationRequest, prompt: list[int], model: ServedModel, tokenization: Tokenization
) -> str:
    """Returns its text, if that is to be echoed."""
    given, param, context = request.prompt, request.prompt_param, model.context_length
    if not prompt:
        raise InvalidRequestError(param, f"The prompt in {param} is empty.")
    if len(prompt) + (request.params.max_new_tokens != 0) > context:
        fault = "is past" if request.pooling else "leaves no room for output in"
        raise InvalidRequestError(
            param,
            f"The prompt has {len(prompt)} tokens, which {fault} the context length of {context}.",
        )
    check_token_ids(param, prompt, model.vocab_size)
    check_token_ids("token_ids_logprob", request.token_ids_logprob, model.vocab_size)
    if (request.prompt_logprobs_from or 0) > len(prompt):
        raise InvalidRequestError(
            "logprob_start_len", f"logprob_start_len is past the prompt's {len(prompt)} tokens."
        )
    if not request.echo:
        return ""
    if isinstance(given, str):
        return given
    skip = request.params.skip_special_tokens
    return await tokenization.decode(prompt, skip_special_tokens=skip)


def _set_output_lengths(batch: Sequence[TokenizedRequest], context_length: int) -> None:
    """Cut each to the context. Those that name no length share what the limits leave."""
    tokens = logprobs = open_sequences = open_logprobs = 0
    for each in batch:
        request, params = each.request, each.request.params
        per_token = 0
        if request.logprobs is not None:
            per_token = params.n * (1 + request.logprobs + len(request.token_ids_logprob))
        if request.prompt_logprobs_from is not None:
            logprobs += per_token * (len(each.prompt) - request.prompt_logprobs_from)
        if params.max_new_tokens is None:
            open_sequences += params.n
            open_logprobs += per_token
        length = min(_claimed_length(params), context_length - len(each.prompt))
        tokens += params.n * length
        logprobs += per_token * length
    remedy = "Split it, or ask for fewer tokens"
    limits.check(tokens, limits.OUTPUT_TOKENS, "output tokens, in all its sequences", None, remedy)
    what = "logprobs, which is sequences x tokens x (1 + alternatives)"
    limits.check(logprobs, limits.LOGPROBS, what, None, f"{remedy} or alternatives")

    spare = (limits.OUTPUT_TOKENS - tokens) // max(1, open_sequences)
    if open_logprobs:
        spare = min(spare, (limits.LOGPROBS - logprobs) // open_logprobs)
    for each in batch:
        params = each.request.params
        wanted = _claimed_length(params) + (spare if params.max_new_tokens is None else 0)
        length = min(wanted, context_length - len(each.prompt))
        each.sampling = structs.replace(
            each.sampling, max_new_tokens=length, min_new_tokens=min(params.min_new_tokens, length)
        )


def _claimed_length(params: SamplingParams) -> int:
    return max(1, params.min_new_tokens) if params.max_new_tokens is None else params.max_new_tokens


def _sampling(request: GenerationRequest, model: ServedModel) -> Sampling:
    """All but the lengths and the seed, which differ between sequences."""
    params, tokenizer, vocab_size = request.params, model.tokenizer, model.vocab_size
    if params.stop and not tokenizer.has_vocabulary:
        raise InvalidRequestError("stop", "This server has no tokenizer. Use stop_token_ids.")
    check_token_ids("logit_bias", params.logit_bias, vocab_size)
    check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
    stop_ids = set(params.stop_token_ids)
    if not params.ignore_eos or params.constraint:  # nothing can follow the end of a grammar
        turn_ends = tokenizer.turn_end_ids if isinstance(request.prompt, Chat) else ()
        stop_ids.update(e for e in (*tokenizer.end_token_ids, *turn_ends) if 0 <= e < vocab_size)

    def chosen(name: str, neutral: float) -> float:
        value: float | None = getattr(params, name)
        return tokenizer.sampling_defaults.get(name, neutral) if value is None else value

    top_p = chosen("top_p", 1.0)  # At 0 only the likeliest token is left.
    return Sampling(
        temperature=min(chosen("temperature", 1.0), _MAX_TEMPERATURE) if top_p else 0.0,
        top_p=top_p or 1.0,
        top_k=int(min(chosen("top_k", -1), vocab_size)),
        min_p=chosen("min_p", 0.0),
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        repetition_penalty=chosen("repetition_penalty", 1.0),
        stop_token_ids=tuple(sorted(stop_ids)),
        logit_bias=tuple(params.logit_bias.items()),
    )
