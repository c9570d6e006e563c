"""A request uses only the model snapshot that it gets after waiting for a load."""

import dataclasses
import shutil
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from msgspec import structs

from server.core.config import PoolingTask
from server.frontend.frontend import Frontend
from server.frontend.generation import RidRegistry
from server.frontend.offload import TextThreads
from server.frontend.pooling import EmbeddingJob, RerankJob, embedding_of, relevance_of
from server.frontend.request import Chat, GenerationRequest, SamplingParams
from server.frontend.text.chat_template import ChatTemplate
from server.frontend.text.options import ImageOptions
from server.frontend.tokenization import ImageSupport
from tests.support.pooling import QWEN_TEMPLATE, LocalServer, save_embedder, write_modules
from tests.support.process import ServerProcess, wait_for


@pytest.fixture(scope="module")
def server(tiny_folder):
    with LocalServer(tiny_folder) as server:
        yield server


def snapshot(server, task=None, template=None, **tokenizer_fields):
    model = server.lifecycle.current_model
    if template is not None:
        tokenizer_fields["chat_template"] = ChatTemplate(template, "test", {})
    tokenizer = dataclasses.replace(model.tokenizer, **tokenizer_fields)
    return dataclasses.replace(model, task=task, tokenizer=tokenizer)


def run(server, prompt, job=None, *, before, after):
    """Run one request that arrives while `before` is current, and waits until `after` loads."""

    @asynccontextmanager
    async def use():
        yield after

    async def generate():
        lifecycle = SimpleNamespace(current_model=before, adapters=None, use=use)
        request = GenerationRequest(rid="a", prompt=prompt, params=SamplingParams(max_new_tokens=4))
        frontend = Frontend(
            lifecycle, 8, TextThreads(), RidRegistry(), ImageSupport(ImageOptions())
        )
        async with frontend.generate([request], "a", job) as batch:
            return (await batch.result())[0]

    return server.run(generate())


def test_an_embedding_has_the_new_instruction_pooling_and_normalization(server):
    old = snapshot(server, PoolingTask(kind="embed", default_prompt="old: ", normalize=False))
    new = snapshot(server, PoolingTask(kind="embed", default_prompt="new: ", pooling="mean"))
    first = run(server, "text", EmbeddingJob(), before=old, after=new)
    assert (list(first.prompt), first.request.pooling) == (server.ids("new: text"), "mean")
    assert sum(value**2 for value in embedding_of(first, None)) == pytest.approx(1)


def test_a_rerank_has_the_new_template(server):
    task = PoolingTask(kind="rerank", answers=(1, 2))
    old = snapshot(server, task, QWEN_TEMPLATE.read_text())
    new = snapshot(server, structs.replace(task, answers=(3, 4)), "{{ messages }} 'yes' 'no'")
    job = RerankJob(query="q", max_document_tokens=3)
    first, second = (run(server, "abcdef", job, before=model, after=new) for model in (old, new))
    assert server.tokenizer.decode(list(first.prompt)).endswith("'abc'}] 'yes' 'no'")
    assert first.request.token_ids_logprob == (3, 4)
    assert relevance_of(first) == pytest.approx(relevance_of(second))


def test_a_chat_has_the_new_template_and_sampling_defaults(server):
    old = snapshot(
        server, template="old{{ messages[0].content }}", sampling_defaults={"temperature": 50.0}
    )
    new = snapshot(
        server, template="new{{ messages[0].content }}", sampling_defaults={"temperature": 0.0}
    )
    chat = Chat([{"role": "user", "content": "Hi"}])
    first, second = (run(server, chat, before=model, after=new) for model in (old, new))
    assert server.tokenizer.decode(list(first.prompt)) == "newHi"
    assert first.take_events() == second.take_events()


def test_the_request_that_reloads_a_changed_folder_gets_the_same_vector_as_the_next(tmp_path):
    folder, changed = tmp_path / "model", tmp_path / "changed"
    save_embedder(folder, seed=1)
    save_embedder(changed, seed=2)
    write_modules(changed, Pooling={"pooling_mode_mean_tokens": True})
    with ServerProcess(folder, "--idle-timeout", 1) as server:

        def embed():
            return server.http.post("/v1/embeddings", json={"input": "hello"}).json()["data"]

        server.wait_ready()
        original = embed()
        wait_for(lambda: server.http.get("/v1/models").json()["data"][0]["state"] == "unloaded")
        shutil.rmtree(folder)
        changed.rename(folder)
        assert embed() == embed() != original
