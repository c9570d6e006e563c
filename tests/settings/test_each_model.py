import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from launcher import Settings
from launcher.settings.adapters import listed
from launcher.settings.fields import each_model, masked
from launcher.settings.models import PER_MODEL
from launcher.settings.parse import parse
from server.errors import UsageError

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def read(tmp_path):
    def read(text, *flags):
        (path := tmp_path / "models.yaml").write_text(text)
        return parse(["--config", str(path), *flags], {})

    return read


def test_the_guides_template_goes_to_the_reranker_alone(read):
    text = re.search("```yaml\n(.*?)```", (DOCS / "guides/several-models.md").read_text(), re.S)[1]
    chat, reranker = each_model(read(text))
    assert chat == Settings(model_path="Qwen/Qwen3-0.6B", served_model_name="chat")
    assert (reranker.chat_template, reranker.context_length) == ("qwen3-reranker", 8192)


def test_the_reference_names_each_setting():
    page = (DOCS / "reference/several-models.md").read_text()
    assert all(f"`{name}`" in page for name in PER_MODEL[: PER_MODEL.index("lora_paths")])


def test_a_models_setting_replaces_the_shared_one_and_null_clears_it(read):
    text = """
models:
  no: {path: /a, revision: 0123, max-model-len: 4K, dtype: null}
  1.10: /b
"""
    first, second = each_model(read(text, "--dtype", "float32", "--context-length", "64"))
    assert (first.served_model_name, second.served_model_name) == ("no", "1.10")
    assert (first.revision, first.context_length, first.dtype) == ("0123", 4096, "auto")
    assert (second.revision, second.context_length, second.dtype) == (None, 64, "float32")


def test_a_file_and_python_take_a_mapping_or_a_list(read):
    own = {"path": Path("/a"), "is_embedding": True}
    settings = Settings(models={"a": own, "b": Path("/b")})
    assert settings == Settings(models=[{"name": "a", **own}, "b=/b"]) == replace(settings)
    assert settings == read("models: {a: {path: /a, is-embedding: yes}, b: /b}")
    assert settings == read("models: [{name: a, path: /a, is-embedding: yes}, b=/b]")


def test_a_models_adapters_add_to_the_shared_flags():
    entries = {"a": {"path": "/a", "lora_paths": {"x": Path("/x")}}, "b": "/b"}
    first, second = each_model(Settings(models=entries))
    assert (first.lora_paths, second.lora_paths, second.enable_lora) == (("x=/x",), None, False)
    settings = Settings(models=entries, lora_paths="a:y=/y", api_key="hunter2")
    assert listed(each_model(settings)[0], ("a",)) == {"a": {"x": "/x", "y": "/y"}}
    assert "hunter2" not in json.dumps(masked(settings))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"path": "/a", "api_key": "hunter2"}, "api_key is not a setting of one model"),
        ({"path": "/a", "tp_size": 2}, "tp_size is not a setting of one model"),
        ({"model_path": "/a"}, "model_path is not a setting of one model. A model takes path"),
        ({"dtype": "float32"}, "Model 'a' needs a path"),
        ({"path": "/a", "name": "c"}, "named by its key"),
        ({"path": "/a", "dtype": "int8"}, "dtype must be one of"),
        ({"path": "/a", "max_lora_rank": 8}, "Model 'a': --max-lora-rank needs"),
        ({"path": "/a", "lora_paths": {"b": "/x"}}, "the model's name, 'b'"),
        ({"path": "/a", "is_embedding": True, "draft_model_idx": 0}, "makes no tokens"),
        ({"path": "s3://key:hunter2@bucket/a"}, "URL"),
        ({"path": "/a", "tokenizer_path": "s3://key:hunter2@bucket/a"}, "URL"),
    ],
)
def test_a_bad_entry_is_refused_before_the_start(read, entry, message):
    models = {"a": entry, "b": "/b"}
    with pytest.raises(UsageError, match=message) as in_python:
        Settings(models=models)
    with pytest.raises(UsageError, match=message) as in_a_file:
        read(json.dumps({"models": models}))
    assert "hunter2" not in f"{in_python.value} {in_a_file.value}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models:\n a: /a\n a: /b", "two models named 'a'"),
        ("models:\n a:\n  path: /a\n  path: /b", "line 4: path is set a second time"),
        ("models:\n a:\n  path: /a\n  chat-templat: x", "line 4: .* Did you mean chat-template"),
        ("models:\n a:\n  path: /a\n  revision:", "line 4: revision has no value"),
        ("models:\n a: [/a]", "line 2: expected a name or a path"),
        ("models:\n- path: /a", "needs a name"),
        ("lora-paths:\n x: /a\n x: /b", "two adapters named 'x'"),
    ],
)
def test_a_bad_file_is_explained(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_shared_tuning_goes_only_to_the_models_that_use_the_feature():
    own = {"path": "/a", "lora_paths": ["sql=/sql"], "speculative_algorithm": None}
    shared = {"max_lora_rank": 16, "speculative_algorithm": "NGRAM"}
    settings = Settings(models={"a": own, "b": "/b"}, speculative_num_draft_tokens=3, **shared)
    tuning = [(one.max_lora_rank, one.speculative_num_draft_tokens) for one in each_model(settings)]
    assert tuning == [(16, None), (None, 3)]
