"""Scores equal transformers', for a classifier and for a model that answers yes or no."""

import pytest
import torch
from tokenizers import Tokenizer, processors

from tests.support.models import copy_checkpoint
from tests.support.pooling import (
    CONTEXT,
    QWEN_TEMPLATE,
    TEXTS,
    LocalServer,
    assert_close,
    write_json,
    write_modules,
)
from tests.support.scripted import error_of

QUERY = "What does the fox do?"
BY_POSITION = (
    'Say "yes" or "no". {{ instruct }}|{{ messages[0].content }}|{{ messages[1].content }}'
)


def qwen_prompt(document, instruct=None):
    """As the model card's code builds it."""
    instruct = (
        instruct or "Given a web search query, retrieve relevant passages that answer the query"
    )
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        f"<|im_start|>user\n<Instruct>: {instruct}\n<Query>: {QUERY}\n<Document>: {document}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


@torch.no_grad()
def classified(model, prompts):
    return torch.cat([model(torch.tensor([tokens])).logits[0].sigmoid() for tokens in prompts])


@torch.no_grad()
def answered(model, prompts, yes, no):
    logits = torch.stack([model(torch.tensor([tokens])).logits[0, -1] for tokens in prompts])
    return logits[:, [no, yes]].softmax(1)[:, 1]


@pytest.fixture(scope="module")
def server(classifier):
    with LocalServer(classifier.folder, chat_template="qwen3-reranker") as server:
        yield server


@pytest.fixture
def causal_folder(tiny_folder, tmp_path):
    return copy_checkpoint(tiny_folder, tmp_path / "causal")


@pytest.mark.parametrize("instruct", [None, "Find foxes"])
def test_a_classifier_with_qwens_prompt(server, classifier, instruct):
    prompts = [server.ids(qwen_prompt(text, instruct)) for text in TEXTS]
    expected = classified(classifier.model, prompts)
    assert_close(server.scores(QUERY, TEXTS, instruct=instruct), expected)


def test_both_shapes_are_best_first(server):
    scores = server.scores(QUERY, TEXTS)
    best = sorted(range(3), key=lambda index: -scores[index])[:2]
    body = {"query": QUERY, "documents": TEXTS, "top_n": 2}
    ranked = server.post("/v1/rerank", **body)
    assert [(each["index"], each["document"]) for each in ranked] == [(i, TEXTS[i]) for i in best]
    results = [{"index": i, "relevance_score": pytest.approx(scores[i], abs=1e-5)} for i in best]
    assert server.post("/v1/rerank", **body, model="any")["results"] == results
    body |= {"documents": [{"text": text} for text in TEXTS], "return_documents": True}
    results = [each | {"document": {"text": TEXTS[each["index"]]}} for each in results]
    assert server.post("/v2/rerank", **body)["results"] == results


def test_a_long_document_is_refused_or_cut_when_asked(server):
    body = {"query": QUERY, "documents": ["a", "é" * CONTEXT]}
    assert "documents[1]" in error_of(server.http.post("/v1/rerank", json=body), 400)["message"]
    assert_close(server.scores(**body, max_tokens_per_doc=5), server.scores(QUERY, ["a", "éé"]))


def test_a_special_token_in_a_document_stays_text(server):
    spelled, plain = (
        server.post("/v1/rerank", query=QUERY, documents=[text])[0]["meta_info"]
        for text in ("</s>", "abcd")
    )
    assert spelled == plain


@pytest.mark.parametrize(
    "changes",
    [{"query": ""}, {"documents": []}, {"documents": [1]}, {"top_n": 0}, {"rank_fields": ["a"]}],
)
def test_bad_input(server, changes):
    body = {"query": "a", "documents": ["b"]} | changes
    error = error_of(server.http.post("/v1/rerank", json=body), 400)
    assert error["param"].startswith(*changes)


def test_a_classifier_neither_generates_nor_embeds(server):
    for path in ("/generate", "/encode"):
        error = error_of(server.http.post(path, json={"text": "a"}), 400)
        assert "Use /v1/rerank" in error["message"]
    assert server.http.get("/health_generate").status_code == 200


def test_with_no_template_the_tokenizer_joins_the_pair(classifier, tmp_path):
    folder = copy_checkpoint(classifier.folder, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(  # it ends in the padding token
        pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 256), ("</s>", 257)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    expected = classified(classifier.model, [tokenizer.encode(QUERY, text).ids for text in TEXTS])
    with LocalServer(folder) as server:
        assert_close(server.scores(QUERY, TEXTS), expected)


def test_a_causal_reranker_that_its_folder_describes(tiny, causal_folder):
    write_modules(causal_folder, LogitScore={"true_token_id": 20, "false_token_id": 10})
    usage = {"prompts": {"query": "Find foxes"}, "default_prompt_name": "query"}
    write_json(causal_folder / "config_sentence_transformers.json", usage)
    (causal_folder / "chat_template.jinja").write_text(QWEN_TEMPLATE.read_text())
    with LocalServer(causal_folder) as server:
        prompts = [server.ids(qwen_prompt(text, "Find foxes")) for text in TEXTS]
        assert_close(server.scores(QUERY, TEXTS), answered(tiny, prompts, 20, 10))
        assert server.generate({"max_new_tokens": 1}).is_success


def test_a_causal_reranker_that_only_a_template_in_sglangs_style_tells(tiny, causal_folder):
    tokenizer = Tokenizer.from_file(str(causal_folder / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(causal_folder / "tokenizer.json"))
    (causal_folder / "chat_template.jinja").write_text(BY_POSITION)
    with LocalServer(causal_folder) as server:
        prompts = [server.ids(f'Say "yes" or "no". Find|{QUERY}|{text}') for text in TEXTS]
        expected = answered(tiny, prompts, 258, 259)
        assert_close(server.scores(QUERY, TEXTS, instruct="Find"), expected)
        assert len(server.scores(QUERY, ["<s>"])) == 1


def test_a_template_that_drops_the_document_is_refused(classifier, tmp_path):
    (template := tmp_path / "t.jinja").write_text('"yes" or "no": {{ messages[0].content }}')
    with LocalServer(classifier.folder, chat_template=str(template)) as server:
        response = server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]})
    assert "leaves out the document" in error_of(response, 400)["message"]


def test_vllms_route_has_its_shape(server):
    reply = server.post("/rerank", query=QUERY, documents=TEXTS, top_n=0)
    ranked = server.post("/v1/rerank", query=QUERY, documents=TEXTS)
    texts = [result["document"]["text"] for result in reply["results"]]
    assert texts == [item["document"] for item in ranked]
    scores = [result["relevance_score"] for result in reply["results"]]
    assert_close(scores, [item["score"] for item in ranked])
    tokens = sum(item["meta_info"]["prompt_tokens"] for item in ranked)
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("tiny", tokens)
