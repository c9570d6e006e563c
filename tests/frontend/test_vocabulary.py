"""However a tokenizer was saved, its ids are transformers'."""

import json
import shutil
import sys
from unittest.mock import Mock

import pytest
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer

from server.errors import LaunchError
from server.frontend.text.tokenizer import load_tokenizer
from server.frontend.text.vocabulary import tokenizer_json
from tests.support.vocabularies import (
    TEXTS,
    byte_level_json,
    normalizing_model,
    sentencepiece_json,
    sentencepiece_model,
    side_files,
    vocab_and_merges,
    write,
)


def assert_same(folder):
    theirs, ours = AutoTokenizer.from_pretrained(folder), load_tokenizer(folder, folder, None)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        for skip in (True, False):
            decoded = theirs.decode(ids, skip_special_tokens=skip)
            assert ours.decode(ids, skip_special_tokens=skip) == decoded
    assert ours.encode(("a cat", "sat")) == theirs.encode("a cat", "sat")  # as for a reranker
    return theirs, ours


@pytest.mark.parametrize(
    ("save", "model_type", "declared"),
    [
        (byte_level_json, "llama", None),
        (byte_level_json, "llama", "PreTrainedTokenizerFast"),
        (byte_level_json, "llama", "GPT2Tokenizer"),
        (byte_level_json, "llama", "GPTNeoXTokenizer"),
        (byte_level_json, "llama", "LlamaTokenizerFast"),
        (byte_level_json, "qwen2", "LlamaTokenizerFast"),
        (byte_level_json, "qwen3", None),
        (byte_level_json, "qwen3", "PreTrainedTokenizerFast"),
        (byte_level_json, "qwen3_5", "Qwen2Tokenizer"),
        (vocab_and_merges, "llama", "GPT2Tokenizer"),
        (vocab_and_merges, "qwen2", "Qwen2Tokenizer"),
        (sentencepiece_json, "llama", "LlamaTokenizer"),
        (sentencepiece_json, "llama", "CodeLlamaTokenizer"),
        (sentencepiece_model, "llama", "CodeLlamaTokenizer"),
        (sentencepiece_json, "mistral", "LlamaTokenizer"),
        (sentencepiece_model, "llama", "LlamaTokenizer"),
        (sentencepiece_model, "mistral", "LlamaTokenizer"),
        (normalizing_model, "mistral", "LlamaTokenizer"),
    ],
)
def test_ids_texts_and_named_tokens_are_transformers(tmp_path, save, model_type, declared):
    (plain := tmp_path / "plain").mkdir()
    saved = save(plain)
    next_id = saved.get_vocab_size(save is not vocab_and_merges) if saved else 400
    for number, (config, files) in enumerate(side_files(next_id)):
        folder = shutil.copytree(plain, tmp_path / str(number))
        names = ("bos", "eos", "unk", "pad", "reply", "image")
        config["chat_template"] = "|".join(f"{{{{ {name}_token }}}}" for name in names)
        config.update({"tokenizer_class": declared} if declared else {})
        write(folder, files | {"tokenizer_config.json": config})
        write(folder, {"config.json": {"model_type": model_type}})
        theirs, ours = assert_same(folder)
        chat = [{"role": "user", "content": "a"}]
        rendered = theirs.apply_chat_template(chat, tokenize=False)
        assert ours.chat_template.render(chat, False, {}) == rendered


@pytest.mark.parametrize("save", [byte_level_json, sentencepiece_json])
def test_the_quick_parse_gives_the_tokenizer_that_the_library_reads(tmp_path, save, monkeypatch):
    saved = save(tmp_path)
    saved.model.ignore_merges = True
    saved.add_tokens([AddedToken("cat", single_word=True), AddedToken("<a>", normalized=False)])
    source = saved.to_str(pretty=True)
    expected = Tokenizer.from_str(source)
    monkeypatch.setattr(tokenizer_json, "Tokenizer", Mock(from_buffer=Tokenizer.from_buffer))
    parsed = tokenizer_json.parse_tokenizer(source)
    assert parsed.to_str() == expected.to_str()
    assert [parsed.encode(t).ids for t in TEXTS] == [expected.encode(t).ids for t in TEXTS]


def test_a_file_that_the_quick_parse_cannot_read_is_left_to_the_library(tmp_path):
    content = json.loads(byte_level_json(tmp_path).to_str())
    content["model"]["new_option"] = True
    assert tokenizer_json.parse_tokenizer(json.dumps(content)).encode("the cat").ids
    del content["model"]["new_option"]
    content["model"]["merges"].append(["no", "such"])
    write(tmp_path, {"tokenizer.json": content})
    with pytest.raises(LaunchError, match=r"not a valid tokenizer.*out of vocabulary"):
        load_tokenizer(tmp_path, tmp_path, None)


def test_a_real_tokenizer(smollm2_folder):
    assert_same(smollm2_folder)


def test_a_class_of_another_kind_than_the_vocabulary_is_not_applied(tmp_path):
    saved = sentencepiece_json(tmp_path)
    write(tmp_path, {"config.json": {"model_type": "qwen2"}})
    assert load_tokenizer(tmp_path, tmp_path, None).encode("the cat") == saved.encode("the cat").ids


def test_a_token_that_cannot_have_its_stated_id_is_named(tmp_path, caplog):
    size = byte_level_json(tmp_path).get_vocab_size()
    write(tmp_path, {"added_tokens.json": {"[CITE]": size + 5}})
    assert load_tokenizer(tmp_path, tmp_path, None).encode("[CITE]") == [size]
    assert f"'[CITE]' the id {size + 5}, but it gets {size}" in caplog.text


@pytest.mark.parametrize(
    ("save", "name", "content", "words"),
    [
        (
            byte_level_json,
            "added_tokens.json",
            '{"a": "b"}',
            "added_tokens.json is not as expected",
        ),
        (byte_level_json, "special_tokens_map.json", '{"eos_token": 1}', "map.json is not as"),
        (vocab_and_merges, "merges.txt", "no such\n", "vocab.json is not a valid tokenizer"),
        (vocab_and_merges, "merges.txt", "a b c\n", "vocab.json is not a valid tokenizer"),
        (vocab_and_merges, "config.json", "{}", "Set tokenizer_class"),
        (sentencepiece_model, "tokenizer.model", "IQ== 0\n", "not a SentencePiece BPE model"),
    ],
)
def test_a_bad_file_is_named(tmp_path, save, name, content, words):
    save(tmp_path)
    write(tmp_path, {"config.json": {"model_type": "qwen3"}})
    (tmp_path / name).write_text(content)
    with pytest.raises(LaunchError, match=words):
        load_tokenizer(tmp_path, tmp_path, None)


def test_sentencepiece_without_the_extra(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.model").touch()
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(LaunchError, match=r"launch-server\[sentencepiece\]"):
        load_tokenizer(tmp_path, tmp_path, None)
