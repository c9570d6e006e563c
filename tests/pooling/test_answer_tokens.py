"""vLLM's launch line for a reranker, which makes a classifier from two tokens of the model."""

import json

import pytest
import torch
from tokenizers import Tokenizer, processors
from transformers import AutoModelForSequenceClassification

from server.errors import LaunchError
from tests.support.models import save_model, tiny_model
from tests.support.pooling import (
    QWEN_TEMPLATE,
    TEXTS,
    LocalServer,
    assert_close,
    write_json,
    write_modules,
)
from tests.support.process import ServerProcess
from tests.support.serving import ADMIN_FLAGS, update

QUERY = "<s>What does the fox do?"
QWEN = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}
MXBAI = {
    "architectures": ["Qwen2ForSequenceClassification"],
    "classifier_from_token": ["0", "1"],
    "method": "from_2_way_softmax",
}


def save_reranker(model, folder, added=("yes", "no")):
    """Save the model, and return its tokenizer, which would put a separator inside a pair."""
    tokenizer = Tokenizer.from_file(path := str(save_model(model, folder) / "tokenizer.json"))
    tokenizer.add_tokens(list(added))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A", pair="$A </s> $B", special_tokens=[("</s>", 257)]
    )
    tokenizer.save(path)
    return tokenizer


@torch.no_grad()
def converted_scores(model, tokenizer, tokens=("no", "yes"), prompts=None):
    """Score with transformers' classifier, whose head is the difference of the two tokens' rows."""
    config = type(model.config).from_dict(model.config.to_dict() | {"id2label": {0: "relevant"}})
    classifier = AutoModelForSequenceClassification.from_config(config).float().eval()
    no, yes = model.lm_head.weight[list(map(tokenizer.token_to_id, tokens))]
    classifier.model, classifier.score.weight.data = model.model, (yes - no)[None]
    encodings = tokenizer.encode_batch(prompts or [QUERY + text for text in TEXTS])
    return torch.cat([classifier(torch.tensor([e.ids])).logits[0].sigmoid() for e in encodings])


def scores(server, query=QUERY):
    """Post as vLLM's clients do, check the reply's shape, and return the scores in order."""
    reply = server.http.post("/v1/rerank", json={"query": query, "documents": TEXTS}).json()
    assert reply.keys() == {"id", "model", "usage", "results"}
    results = sorted(reply["results"], key=lambda result: result["index"])
    assert [result["document"]["text"] for result in results] == TEXTS
    return [result["relevance_score"] for result in results]


@pytest.mark.parametrize(
    ("family", "overrides", "tied"),
    [("qwen3", QWEN, True), ("qwen3", QWEN, False), ("qwen2", MXBAI, False)],
)
def test_the_scores_are_those_of_the_converted_model(family, overrides, tied, tmp_path, caplog):
    tokenizer = save_reranker(model := tiny_model(family, tie_word_embeddings=tied), tmp_path)
    expected = converted_scores(model, tokenizer, overrides["classifier_from_token"])
    with LocalServer(tmp_path, json_model_override_args=overrides, runner="pooling") as server:
        assert_close(scores(server), expected)
    assert "changes nothing" not in caplog.text


def test_only_a_template_that_the_flag_names_is_applied(tmp_path):
    tokenizer = save_reranker(model := tiny_model("qwen3"), tmp_path)
    write_modules(tmp_path, LogitScore={"true_token_id": 20, "false_token_id": 10})
    usage = {"prompts": {"query": "Find foxes"}, "default_prompt_name": "query"}
    write_json(tmp_path / "config_sentence_transformers.json", usage)
    (tmp_path / "chat_template.jinja").write_text(QWEN_TEMPLATE.read_text())
    with LocalServer(tmp_path, json_model_override_args=QWEN, is_embedding=True) as server:
        assert_close(scores(server), converted_scores(model, tokenizer))

    (template := tmp_path / "score.jinja").write_text(
        '{% for m in messages %}{{ "Q" if m.role == "query" else "D" if m.role == "document" }}'
        "{{ m.content }}{% endfor %}"
    )
    expected = converted_scores(model, tokenizer, prompts=[f"QWhy?D{text}" for text in TEXTS])
    with LocalServer(
        tmp_path, json_model_override_args=QWEN, chat_template=str(template)
    ) as server:
        assert_close(scores(server, "Why?"), expected)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Save a model that has no row for the tokenizer's last token."""
    folder = tmp_path_factory.mktemp("reranker")
    save_reranker(tiny_model("qwen3", vocab_size=260), folder, ["yes", "no", "beyond"])
    return folder


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"classifier_from_token": ["no", "maybe"]}, "names 'maybe', which is not a token"),
        ({"classifier_from_token": ["beyond", "yes"]}, "names 'beyond', which is not a token"),
        ({"classifier_from_token": ["yes", "yes"]}, "two different tokens"),
        ({"classifier_from_token": ["no", "yes", "a"]}, "two different tokens"),
        ({"classifier_from_token": []}, "two different tokens"),
        ({"classifier_from_token": None}, "two different tokens"),
        ({"classifier_from_token": [1, 2]}, "classifier_from_token"),
        ({"classifier_from_token": "no"}, "classifier_from_token"),
        ({"classifier_from_token": ["yes"], "method": "no_post_processing"}, "the method"),
    ],
)
def test_bad_tokens_fail_the_start(folder, changes, cause):
    with pytest.raises(LaunchError, match=cause):
        LocalServer(folder, json_model_override_args=QWEN | changes)


def test_the_pooling_runner_refuses_a_model_that_only_generates(folder):
    with pytest.raises(LaunchError, match="describes neither"):
        LocalServer(folder, runner="pooling")


@pytest.mark.slow
def test_the_whole_line_on_two_ranks_through_updates(tmp_path):
    old, new = tiny_model("qwen3"), tiny_model("qwen3", seed=1)
    old_tokenizer = save_reranker(old, tmp_path / "old")
    new_tokenizer = save_reranker(new, tmp_path / "new", ["no", "yes"])  # with other ids
    save_reranker(new, tmp_path / "bad", ["no"])
    flags = ["--runner", "pooling", "--convert", "classify", "--task", "score", *ADMIN_FLAGS]
    flags += ["--hf_overrides", json.dumps(QWEN), "--max-model-len", 512, "-tp", 2]

    with ServerProcess(tmp_path / "old", *flags) as server:
        assert "names 'yes'" in update(server.wait_ready(), tmp_path / "bad").text
        assert_close(scores(server), converted_scores(old, old_tokenizer))
        update(server, tmp_path / "new").raise_for_status()
        assert_close(scores(server), converted_scores(new, new_tokenizer))
