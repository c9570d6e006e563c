"""Vectors equal transformers' hidden states, pooled."""

import base64
from array import array

import openai
import pytest
import torch
from msgspec.structs import replace
from torch.nn.functional import normalize

from server.frontend import limits
from tests.support import engine
from tests.support.editing import edit_tensors, to_fp8
from tests.support.pooling import (
    CONTEXT,
    TEXTS,
    LocalServer,
    assert_close,
    hidden_states,
    save_embedder,
    write_json,
    write_modules,
)
from tests.support.process import ServerProcess, wait_for
from tests.support.scripted import error_of, metrics

ADMIN = {"Authorization": "Bearer admin"}


def last_token(model, tokens, dimensions=None):
    return normalize(hidden_states(model, tokens)[-1, :dimensions], dim=0)


@pytest.fixture(scope="module")
def server(embedder):
    with LocalServer(embedder.folder) as server:
        yield server


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 10}])
def test_the_openai_sdk(server, embedder, options):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="any", input=TEXTS, **options)
    prompts = list(map(server.ids, TEXTS))
    assert [each.index for each in reply.data] == [0, 1, 2]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, prompts))
    for each, tokens in zip(reply.data, prompts, strict=True):
        assert_close(each.embedding, last_token(embedder.model, tokens, options.get("dimensions")))


def test_every_form_of_input_and_output_gives_the_same_vector(server, embedder):
    text, tokens = TEXTS[0], server.ids(TEXTS[0])
    (packed,) = server.embed(text, encoding_format="base64")
    vectors = [
        array("f", base64.b64decode(packed)).tolist(),
        *server.embed(tokens),
        *server.embed([tokens, tokens]),
        *server.embed("dropped" + text, truncate_prompt_tokens=len(tokens)),
        server.post("/encode", text=text)["embedding"],
        server.post("/encode", input_ids=[tokens])[0]["embedding"],
    ]
    assert_close(vectors, last_token(embedder.model, tokens).expand(7, -1))


def test_a_prefix_hit_gives_the_same_vector_and_a_salt_prevents_one(server):
    text = "A text that no other test has sent, and that fills more than two pages."
    first, again, salted = (server.post("/encode", text=text, cache_salt=s) for s in "aab")
    cached = [each["meta_info"]["cached_tokens"] for each in (first, again, salted)]
    assert cached == [0, len(text) - 1, 0]
    assert_close(again["embedding"], first["embedding"], 1e-5)


def test_a_named_prompt_goes_before_the_text(server):
    assert_close(server.embed("bees", prompt_name="query"), server.embed("Query: bees"), 1e-5)


def test_a_text_may_fill_the_context_and_a_batch_the_queue(server):
    assert len(server.embed("x" * CONTEXT)) == 1
    assert len(server.embed(list(map(str, range(200))))) == 200


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"input": ""}, "input", "empty"),
        ({"input": []}, "input", "empty"),
        ({"input": ["a", ""], "prompt_name": "query"}, "input", "input[1]"),
        ({"input": [270]}, "input", "outside the vocabulary"),
        ({"input": "x" * (CONTEXT + 1)}, "input", f"> {CONTEXT} maximum. This model's max"),
        ({"input": ["a"] * (limits.BATCH_SIZE + 1)}, "input", ""),
        ({"input": ["a"] * 300}, None, "--max-queued-requests"),
        ({"input": "a", "dimensions": 65}, "dimensions", "only 64"),
        ({"input": "a", "dimensions": 0}, "dimensions", ""),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", ""),
        ({"input": "a", "prompt_name": "other"}, "prompt_name", "query, document"),
        ({"input": [1], "prompt_name": "query"}, "prompt_name", "token ids"),
        ({"input": "a", "normalize": False}, "normalize", "does not support"),
    ],
)
def test_bad_input(server, body, param, cause):
    error = error_of(server.http.post("/v1/embeddings", json=body), 400)
    assert (error["param"] or "").startswith(param or "") and cause in error["message"]


def test_the_other_routes_say_what_the_model_is_for(server):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "model": "m"}
    bodies = {
        "/generate": {"text": "Hi", "stream": True},
        "/v1/completions": {"prompt": "Hi"},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": "Hi"},
        "/v1/rerank": {"query": "a", "documents": ["b"]},
    }
    for path, body in bodies.items():
        response = server.http.post(path, json=body)
        assert (response.status_code, "Use /v1/embeddings" in response.text) == (400, True), path
    assert "either text" in error_of(server.http.post("/encode"), 400)["message"]
    assert server.http.get("/health_generate").status_code == 200


def test_an_aborted_request_gets_an_error_and_leaves_nothing(server):
    server.paused = True
    body = {"input": TEXTS, "rid": "mine"}
    pending = server.in_background(server.http.post, "/v1/embeddings", json=body)
    wait_for(lambda: server.core.scheduler.has_work)
    server.post("/abort_request", rid="mine")
    assert "aborted" in error_of(pending.result(), 503)["message"]
    server.paused = False
    assert not server.core.scheduler.has_work and not metrics(server.http)["requests_queued"]


def test_the_mean_is_of_every_token_across_chunks_and_repeats(folder, embedder):
    write_modules(folder, Pooling={"pooling_mode": "mean"})
    with LocalServer(folder) as server:
        means = [hidden_states(embedder.model, server.ids(text)).mean(0) for text in TEXTS]
        for _ in range(2):
            assert_close(server.embed(TEXTS), torch.stack(means))


def test_a_default_prompt_a_chat_template_and_a_stored_length_are_applied(folder, embedder):
    usage = {"prompts": {"task": "Find"}, "default_prompt_name": "task", "truncate_dim": 8}
    write_json(folder / "config_sentence_transformers.json", usage)
    write_json(folder / "sentence_bert_config.json", {"modality_config": {"message": {}}})
    with LocalServer(folder) as server:
        tokens = server.ids("<|system|>Find</s><|user|>bees</s>")
        assert_close(server.embed("bees")[0], last_token(embedder.model, tokens)[:8])


def test_the_flag_makes_an_embedder_of_a_chat_model_and_reads_no_head(tiny, tiny_folder):
    plan = engine.plan_for(tiny_folder, is_embedding=True)
    assert not [p for p in plan.ranks[0] if "head" in p.pieces[0].source.name]
    with LocalServer(tiny_folder, is_embedding=True) as server:
        assert_close(server.embed("bees")[0], last_token(tiny.model, server.ids("bees")))


def pooled(loaded, prompts, pooling):
    requests = [engine.request(i, p, None, max_new_tokens=0) for i, p in enumerate(prompts)]
    requests = [replace(each, pooling=pooling) for each in requests]
    return [output for (output,) in engine.generate(loaded, *requests, chunked_prefill_size=16)]


@pytest.mark.parametrize("pooling", ["lasttoken", "mean"])
def test_on_the_simulated_gpu(embedder, simulator, pooling):
    prompts = [range(20), [7], range(37)]
    plan = engine.plan_for(embedder.folder)
    loaded = engine.load(plan, device="cuda", attention_backend="triton", max_total_tokens=256)
    for prompt, output in zip(prompts, pooled(loaded, prompts, pooling), strict=True):
        states = hidden_states(embedder.model, prompt)
        expected = states.mean(0) if pooling == "mean" else states[-1]
        assert_close(array("f", output.pooled).tolist(), expected)


@pytest.mark.parametrize("stored", ["bfloat16", "fp8"])
def test_narrow_weights_give_nearly_the_same_vector(folder, embedder, stored):
    if stored == "fp8":
        to_fp8(folder, "fp8", "tensor")
    loaded = engine.load(engine.plan_for(folder, dtype="bfloat16"))
    (output,) = pooled(loaded, [range(40)], "mean")
    ours, theirs = array("f", output.pooled), hidden_states(embedder.model, range(40)).mean(0)
    assert torch.cosine_similarity(torch.tensor(ours), theirs, dim=0) > 0.98


def test_a_vector_that_is_not_finite_fails_its_request_alone(embedder, inference_mode):
    loaded = engine.load(engine.plan_for(embedder.folder))
    loaded.runner.model.embed[5].fill_(torch.inf)
    outputs = pooled(loaded, [[4, 5], [4, 6]], "lasttoken")
    assert [output.finish for output in outputs] == ["error", "length"]


def test_two_ranks_through_an_update_and_a_sleep(folder, embedder, tmp_path):
    newer = save_embedder(tmp_path / "newer", seed=1)
    flags = "--tp-size", 2, "--admin-api-key", "admin", "--chunked-prefill-size", 16
    with ServerProcess(embedder.folder, *flags) as server:

        def check(model):
            reply = server.http.post("/encode", json={"input_ids": list(range(40))})
            assert_close(reply.json()["embedding"], last_token(model, range(40)))

        def admin(path, **body):
            return server.http.post(path, json=body, headers=ADMIN)

        server.wait_ready()
        check(embedder.model)
        assert server.http.get("/model_info").json()["is_generation"] is False
        with edit_tensors(folder) as tensors:
            tensors["embed_tokens.weight"][3, 0] = torch.nan
        assert "not finite" in admin("/update_weights_from_disk", model_path=str(folder)).text
        check(embedder.model)
        assert admin("/update_weights_from_disk", model_path=str(tmp_path / "newer")).is_success
        check(newer)
        assert admin("/release_memory_occupation").is_success
        error_of(server.http.post("/v1/embeddings", json={"input": "a"}), 503)
        assert admin("/resume_memory_occupation").is_success
        check(newer)
