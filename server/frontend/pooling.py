"""Embedding and reranking: from texts to requests, and from finished sequences to numbers."""

import asyncio
import math
from array import array
from collections.abc import Sequence

from msgspec.structs import replace

from server.core.config import PoolingTask
from server.frontend.errors import InvalidRequestError
from server.frontend.events import TextDelta
from server.frontend.lifecycle import ServedModel
from server.frontend.request import Chat, GenerationRequest, Pair, SamplingParams
from server.frontend.sequence import SequenceState
from server.frontend.text.errors import TextError

_NO_OUTPUT = SamplingParams(max_new_tokens=0)
_ONE_TOKEN = SamplingParams(max_new_tokens=1, temperature=0)


class Embedder:
    """For one request. Making one refuses a model that gives no vectors."""

    def __init__(self, model: ServedModel, dimensions: int | None) -> None:
        if model.task is None or model.task.kind != "embed":
            remedy = (
                "Use /v1/rerank."
                if model.task
                else "Start the server with --is-embedding for that."
            )
            raise InvalidRequestError(None, f"This model does not give embeddings. {remedy}")
        self._model, self._task, self._dimensions = model, model.task, dimensions
        most = min(model.hidden_size, model.task.dimensions or model.hidden_size)
        if dimensions is not None and dimensions > most:
            raise InvalidRequestError("dimensions", f"This model has only {most} dimensions.")

    async def requests(
        self, inputs: Sequence[str | list[int]], prompt_name: str | None, param: str
    ) -> list[GenerationRequest]:
        """Token ids are taken as they are. The caller gives each request its id."""
        task, prompt = self._task, self._task.default_prompt
        has_texts = isinstance(inputs[0], str)
        if prompt_name is not None:
            if not has_texts:
                raise InvalidRequestError("prompt_name", "A prompt cannot go before token ids.")
            if prompt_name not in task.prompts:
                names = ", ".join(task.prompts) or "none"
                raise InvalidRequestError("prompt_name", f"This model's prompts are: {names}.")
            prompt = task.prompts[prompt_name]
        if has_texts and task.uses_chat_template:
            await _check_template(self._model, _chat(task, prompt, user="text_probe"), ["text"])

        def request(given: str | list[int]) -> GenerationRequest:
            whole: str | list[int] | Chat = given
            if given and isinstance(given, str):  # an empty one is refused further on
                whole = (
                    _chat(task, prompt, user=given) if task.uses_chat_template else prompt + given
                )
            return GenerationRequest(
                rid="", prompt=whole, params=_NO_OUTPUT, prompt_param=param, pooling=task.pooling
            )

        return list(map(request, inputs))

    def vector(self, sequence: SequenceState) -> "array[float]":
        vector = array("f", sequence.pooled)
        if self._dimensions is not None:
            del vector[self._dimensions :]
        if self._task.normalize and (norm := math.hypot(*vector)):
            vector = array("f", [value / norm for value in vector])
        return vector[: self._task.dimensions]


class Reranker:
    """For one request. Making one refuses a model that scores no pairs."""

    def __init__(self, model: ServedModel) -> None:
        template = model.tokenizer.chat_template
        is_for_pairs = template is not None and template.is_for_pairs
        task = model.task
        if task is None and is_for_pairs:
            yes, no = map(model.tokenizer.backend.token_to_id, ("yes", "no"))
            task = PoolingTask(kind="rerank", answers=(yes, no))
        if task is None or task.kind != "rerank":
            remedy = "Use /v1/embeddings." if task else "A reranker needs its --chat-template."
            raise InvalidRequestError(None, f"This model does not rerank. {remedy}")
        self._answers = tuple(token for token in task.answers or () if token is not None)
        if task.answers and len(self._answers) != 2:
            raise InvalidRequestError(None, "This model lacks a token for yes or one for no.")
        self._model, self._task = model, task
        self._uses_template = is_for_pairs or task.uses_chat_template
        self._takes_system = not is_for_pairs or (
            template is not None and template.names_pair_roles
        )

    async def requests(
        self, query: str, documents: Sequence[str], instruct: str | None
    ) -> list[GenerationRequest]:
        """The caller gives each request its id."""
        if self._uses_template:
            probe = self._chat("query_probe", "document_probe", instruct and "instruct_probe")
            parts = ["query", "document", *["instruct"] * bool(instruct)]
            await _check_template(self._model, probe, parts)
        shared = GenerationRequest(rid="", prompt="", params=_NO_OUTPUT, prompt_param="documents")
        if self._answers:
            shared = replace(shared, params=_ONE_TOKEN, logprobs=0, token_ids_logprob=self._answers)
        else:
            shared = replace(shared, pooling="lasttoken")
        if self._uses_template:
            return [replace(shared, prompt=self._chat(query, each, instruct)) for each in documents]
        first = (instruct or self._task.default_prompt) + query
        return [replace(shared, prompt=Pair(first, each)) for each in documents]

    def score(self, sequence: SequenceState) -> float:
        """From 0 to 1."""
        if self._answers:
            *_, delta = (each for each in sequence.take_events() if isinstance(each, TextDelta))
            (yes, _), (no, _) = next(iter(delta.logprobs)).top
            logit = yes - no
        else:
            (logit,) = array("f", sequence.pooled)
        return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))  # a sigmoid, with no overflow

    def _chat(self, query: str, document: str, instruct: str | None) -> Chat:
        system = (instruct or self._task.default_prompt) if self._takes_system else ""
        chat = _chat(self._task, system, query=query, document=document)
        return replace(chat, variables={"instruct": instruct}) if instruct else chat


def _chat(task: PoolingTask, system: str, **turns: str) -> Chat:
    turns = {"system": system, **turns} if system else turns
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    return Chat(messages, add_generation_prompt=task.add_generation_prompt)


async def _check_template(model: ServedModel, probe: Chat, parts: Sequence[str]) -> None:
    """A template drops the roles that it does not know, and every input would then score alike."""
    remedy = "Start the server with the model's own --chat-template."
    if (template := model.tokenizer.chat_template) is None:
        raise InvalidRequestError(None, f"This model has no chat template. {remedy}")
    arguments = probe.messages, probe.add_generation_prompt, probe.variables
    try:
        text = template.render_if_quick(*arguments)
        text = text or await asyncio.to_thread(template.render, *arguments)
    except TextError as error:
        raise InvalidRequestError(None, str(error)) from None
    for part in parts:
        if f"{part}_probe" not in text:
            raise InvalidRequestError(None, f"The chat template leaves out the {part}. {remedy}")
