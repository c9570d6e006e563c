"""Embedding and reranking: builds their prompts, and reads vectors and scores from sequences.

A route describes the work as a job and passes it to `Frontend.generate`. A job holds only what
the client sent, so it applies to whichever model snapshot the request binds to.
"""

import math
from array import array
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from server.core.config import PoolingTask
from server.frontend.errors import InvalidRequestError
from server.frontend.events import TextDelta
from server.frontend.lifecycle import ServedModel
from server.frontend.offload import TimeSlicer
from server.frontend.request import Chat, GenerationRequest, Pair, SamplingParams
from server.frontend.sequence import SequenceState
from server.frontend.text.rendering import PoolingChat
from server.frontend.tokenization import AsyncTokenizer, attribute_errors

_NO_OUTPUT = SamplingParams(max_new_tokens=0)
_ONE_TOKEN = SamplingParams(max_new_tokens=1, temperature=0)


class EmbeddingJob(Struct, frozen=True, kw_only=True):
    """Embeds each request's prompt. Token ids are used as they are, with no instruction."""

    dimensions: int | None = None
    prompt_name: str | None = None  # selects one of the model's instructions

    async def prepare(
        self, requests: Sequence[GenerationRequest], model: ServedModel, tokenizer: AsyncTokenizer
    ) -> list[GenerationRequest]:
        if (task := model.task) is None or task.kind != "embed":
            remedy = "Use /v1/rerank." if task else "Start the server with --is-embedding for that."
            raise InvalidRequestError(None, f"This model does not give embeddings. {remedy}")
        available = min(model.hidden_size, task.dimensions or model.hidden_size)
        if self.dimensions is not None and self.dimensions > available:
            raise InvalidRequestError("dimensions", f"This model has only {available} dimensions.")
        has_texts = isinstance(requests[0].prompt, str)
        instruction = self._instruction(task, has_texts)
        if has_texts and task.uses_chat_template:
            await _check_template(tokenizer, _chat(task, instruction, user="text_probe"), ["text"])
        prepared = []
        for request in requests:
            prompt = request.prompt
            if prompt and isinstance(prompt, str):  # An empty text stays empty, and is refused.
                chat = _chat(task, instruction, user=prompt)
                prompt = chat if task.uses_chat_template else instruction + prompt
            prepared.append(
                replace(request, prompt=prompt, params=_NO_OUTPUT, pooling=task.pooling)
            )
        return prepared

    def _instruction(self, task: PoolingTask, has_texts: bool) -> str:
        if self.prompt_name is None:
            return task.default_prompt
        if not has_texts:
            raise InvalidRequestError("prompt_name", "A prompt cannot go before token ids.")
        if self.prompt_name not in task.prompts:
            names = ", ".join(task.prompts) or "none"
            raise InvalidRequestError("prompt_name", f"This model's prompts are: {names}.")
        return task.prompts[self.prompt_name]


class RerankJob(Struct, frozen=True, kw_only=True):
    """Scores each request's prompt, which is the text of a document, against a query."""

    query: str
    instruct: str | None = None
    max_document_tokens: int | None = None

    async def prepare(
        self, requests: Sequence[GenerationRequest], model: ServedModel, tokenizer: AsyncTokenizer
    ) -> list[GenerationRequest]:
        task, template = _rerank_task(model), model.tokenizer.chat_template
        to_id = model.tokenizer.backend.token_to_id
        answers = (
            to_id(token) if isinstance(token, str) else token for token in task.answers or ()
        )
        answer_ids = tuple(token for token in answers if token is not None)
        if task.answers and len(answer_ids) != 2:
            raise InvalidRequestError(None, "This model lacks a token for yes or one for no.")
        documents = await self._documents(requests, tokenizer)
        uses_template, takes_system = task.uses_chat_template, True
        if template is not None and template.is_for_reranking:
            uses_template, takes_system = True, template.names_rerank_roles
        prompts: Sequence[Chat | Pair | str]
        if task.follows_vllm and not task.uses_chat_template:
            prompts = [(self.instruct or "") + self.query + document for document in documents]
        elif uses_template:
            probe = RerankJob(query="query_probe", instruct=self.instruct and "instruct_probe")
            parts = ["query", "document", "instruct"] if self.instruct else ["query", "document"]
            probe_chat = probe._chat(task, "document_probe", takes_system)
            await _check_template(tokenizer, probe_chat, parts)
            prompts = [self._chat(task, document, takes_system) for document in documents]
        else:
            query = (self.instruct or task.default_prompt) + self.query
            prompts = [Pair(query, document) for document in documents]
        # A causal reranker answers yes or no. A classifier's head gives the logit directly.
        scoring = (
            {"params": _ONE_TOKEN, "logprobs": 0, "token_ids_logprob": answer_ids}
            if answer_ids
            else {"params": _NO_OUTPUT, "pooling": "lasttoken"}
        )
        pairs = zip(requests, prompts, strict=True)
        return [replace(request, prompt=prompt, **scoring) for request, prompt in pairs]

    async def _documents(
        self, requests: Sequence[GenerationRequest], tokenizer: AsyncTokenizer
    ) -> list[str]:
        """Truncate the documents. Truncating a prompt would cut off the question at its end."""
        documents, slicer = [str(request.prompt) for request in requests], TimeSlicer()
        if (limit := self.max_document_tokens) is not None:
            for index, document in enumerate(documents):
                with attribute_errors(requests[index].prompt_param, index):
                    token_ids = await tokenizer.encode_text(document, add_special_tokens=False)
                    if len(token_ids) > limit:
                        text = await tokenizer.decode(token_ids[:limit], skip_special_tokens=False)
                        documents[index] = text.rstrip("\ufffd")  # The cut may split a character.
                await slicer.yield_if_due()
        return documents

    def _chat(self, task: PoolingTask, document: str, takes_system: bool) -> Chat:
        system = (self.instruct or task.default_prompt) if takes_system else ""
        chat = _chat(task, system, query=self.query, document=document)
        return replace(chat, variables={"instruct": self.instruct}) if self.instruct else chat


def embedding_of(sequence: SequenceState, dimensions: int | None) -> "array[float]":
    """Return a finished sequence's vector, truncated and normalized as its own model specifies."""
    task = sequence.model.task
    assert task is not None
    vector = array("f", sequence.pooled)[:dimensions]
    if task.normalize and (norm := math.hypot(*vector)):
        vector = array("f", [value / norm for value in vector])
    return vector[: task.dimensions]


def relevance_of(sequence: SequenceState) -> float:
    """Return a finished sequence's rerank score, from 0 to 1."""
    if sequence.request.pooling:
        (logit,) = array("f", sequence.pooled)
    else:
        *_, delta = (event for event in sequence.take_events() if isinstance(event, TextDelta))
        (yes, _), (no, _) = next(iter(delta.logprobs)).top
        logit = yes - no
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))  # a sigmoid that cannot overflow


def _rerank_task(model: ServedModel) -> PoolingTask:
    """Return the model's rerank task. A language model with a reranker's template has one too."""
    task, template = model.task, model.tokenizer.chat_template
    if task is None and template is not None and template.is_for_reranking:
        return PoolingTask(kind="rerank", answers=("yes", "no"))
    if task is None or task.kind != "rerank":
        remedy = "Use /v1/embeddings." if task else "A reranker needs its --chat-template."
        raise InvalidRequestError(None, f"This model does not rerank. {remedy}")
    return task


def _chat(task: PoolingTask, system: str, **turns: str) -> Chat:
    turns = {"system": system, **turns} if system else turns
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    return PoolingChat(messages, add_generation_prompt=task.add_generation_prompt)


async def _check_template(tokenizer: AsyncTokenizer, probe: Chat, parts: Sequence[str]) -> None:
    """Refuse a template that drops a part of the chat, since every input would then score alike."""
    with attribute_errors(None):
        text = (await tokenizer.render(probe)).text
    for part in parts:
        if f"{part}_probe" not in text:
            remedy = "Start the server with the model's own --chat-template."
            raise InvalidRequestError(None, f"The chat template leaves out the {part}. {remedy}")
