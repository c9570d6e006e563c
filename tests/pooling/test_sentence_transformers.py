"""Against sentence-transformers, on folders that it saves."""

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)
from tokenizers import Tokenizer

from server.errors import LaunchError
from tests.support.editing import edit_config
from tests.support.models import save_model, tiny_model
from tests.support.pooling import QWEN_TEMPLATE, TEXTS, LocalServer, assert_close, save_classifier

QUERY = "What does the fox do?"


def use_template(folder, template):
    edit_config(folder, name="tokenizer_config.json", pad_token="</s>")
    if template is None:
        (folder / "chat_template.jinja").unlink()
    elif template == "qwen":
        (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE.read_text())


def save_embedder(tmp_path, template, *modules, **options):
    base = save_model(tiny_model("qwen3"), tmp_path / "base")
    use_template(base, template)
    model = SentenceTransformer(modules=[Transformer(str(base)), *modules], **options)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    return tmp_path / "saved"


@pytest.mark.parametrize(
    ("mode", "normalized", "template"),
    [("lasttoken", True, None), ("lasttoken", False, "chat"), ("mean", False, None)],
)
def test_vectors(tmp_path, mode, normalized, template):
    modules = Pooling(64, mode), *[Normalize()] * normalized
    folder = save_embedder(tmp_path, template, *modules, prompts={"query": "Query: "})
    theirs = SentenceTransformer(str(folder))
    with LocalServer(folder) as server:
        for name in (None, "query"):
            expected = theirs.encode(TEXTS, prompt_name=name)
            assert_close(server.embed(TEXTS, prompt_name=name), expected)
        expected = theirs.encode(TEXTS, truncate_dim=9, normalize_embeddings=normalized)
        assert_close(server.embed(TEXTS, dimensions=9), expected)


def test_a_default_prompt_and_a_stored_length(tmp_path):
    options = {"prompts": {"task": "Find: "}, "default_prompt_name": "task", "truncate_dim": 9}
    folder = save_embedder(tmp_path, None, Pooling(64, "mean"), Normalize(), **options)
    with LocalServer(folder) as server:
        assert_close(server.embed(TEXTS), SentenceTransformer(str(folder)).encode(TEXTS))


def test_a_dense_module_is_refused(tmp_path):
    folder = save_embedder(tmp_path, None, Pooling(64, "mean"), Dense(64, 8))
    with pytest.raises(LaunchError, match="Dense"):
        LocalServer(folder)


@pytest.mark.parametrize(
    ("form", "template"),
    [("classifier", None), ("classifier", "chat"), ("causal", None), ("causal", "qwen")],
)
def test_scores(tmp_path, form, template):
    base, folder = tmp_path / "base", tmp_path / "saved"
    if form == "classifier":
        save_classifier(base)
    else:
        save_model(tiny_model("qwen3"), base)
        tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
        tokenizer.add_tokens(["yes", "no"])
        tokenizer.save(str(base / "tokenizer.json"))
    use_template(base, template)
    prompts = {"prompts": {"query": "Find foxes. "}, "default_prompt_name": "query"}
    CrossEncoder(str(base), **prompts).save(str(folder), create_model_card=False)
    theirs, pairs = CrossEncoder(str(folder)), [(QUERY, text) for text in TEXTS]
    with LocalServer(folder) as server:
        for instruct in (None, "Find dogs. "):
            expected = theirs.predict(pairs, prompt=instruct)
            assert_close(server.scores(QUERY, TEXTS, instruct=instruct), torch.tensor(expected))
