"""However a tokenizer was saved, its ids are transformers'."""

import io
import json
import random
import shutil
import sys
from unittest.mock import Mock

import pytest
import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence
from transformers import AutoTokenizer

from server.errors import LaunchError
from server.frontend.text.tokenizer import load_tokenizer
from server.frontend.text.vocabulary import tokenizer_json

WORDS = ["a", "the", "cat", "Cat's", "sat", "12", "345", "é", "e\u0301", "हिन्दी", "猫", "?!"]
SPACES = [" ", " ", "  ", "\n", "\t"]
MARKS = ["<s>", "</s>", "<unk>", "<|endoftext|>", "<end>", "[CITE]", "<a>", "<b>", "<user>", "🙂"]


def texts(parts, count):
    rng = random.Random(0)
    return ["".join(rng.choices(parts, k=rng.randint(1, 12))) for _ in range(count)]


CORPUS, TEXTS = texts(WORDS + SPACES, 300), texts(WORDS + SPACES * 2 + MARKS, 100)


def byte_level_json(folder):
    """With steps of its own, so that a class's differ from them."""
    saved = Tokenizer(models.BPE())
    saved.pre_tokenizer, saved.decoder = ByteLevel(False, use_regex=False), decoders.ByteLevel()
    options = {"initial_alphabet": ByteLevel.alphabet(), "show_progress": False}
    saved.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=400, **options))
    saved.pre_tokenizer = Sequence([Digits(individual_digits=True), ByteLevel(False)])
    saved.add_special_tokens(["<|endoftext|>", AddedToken("<end>", rstrip=True)])
    saved.save(str(folder / "tokenizer.json"))
    return saved


def vocab_and_merges(folder):
    saved = byte_level_json(folder)
    saved.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    return saved


def sentencepiece_json(folder):
    """As transformers converted Llama 2's, before `legacy` had a meaning."""
    saved = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    saved.pre_tokenizer = Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=reserved, show_progress=False)
    saved.train_from_iterator(CORPUS, trainer)
    saved = Tokenizer(saved.model)
    saved.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    saved.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    saved.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    saved.add_special_tokens(reserved[:3])
    saved.save(str(folder / "tokenizer.json"))
    return saved


def sentencepiece_model(folder, **options):
    options = options or {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        user_defined_symbols=["<user>"],
        num_threads=1,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def normalizing_model(folder):
    sentencepiece_model(folder, remove_extra_whitespaces=True)


def side_files(next_id):
    """Each is tokenizer_config.json's keys, and the other files."""
    listed = {
        next_id: {"content": "[CITE]", "lstrip": True, "normalized": True, "special": False},
        next_id + 1: {"content": "<a>", "normalized": False, "special": True},
    }
    stripping = {"content": "<b>", "lstrip": True, "normalized": False}
    added = {"added_tokens.json": {"<a>": next_id + 1, "[CITE]": next_id}}
    names = {"eos_token": stripping, "additional_special_tokens": ["<a>", "<end>"]}
    yield {}, {}
    yield {"legacy": True, "add_bos_token": True, "bos_token": "<s>"}, added
    yield {"legacy": False, "eos_token": "<a>"}, added | {"special_tokens_map.json": names}
    yield {"add_prefix_space": False, "added_tokens_decoder": listed, "unk_token": None}, added
    yield {"add_prefix_space": True, "additional_special_tokens": ["<b>", "cat"]}, {}
    yield {"extra_special_tokens": {"reply_token": "<b>"}, "image_token": "<a>"}, {}
    yield {"eos_token": stripping | {"__type": "AddedToken"}, "add_eos_token": True}, {}
    yield {"eos_token": "<end>", "split_special_tokens": True}, {}


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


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
