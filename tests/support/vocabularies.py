"""Small tokenizers of each kind, as their files are saved, and texts to try them on."""

import io
import json
import random

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence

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
