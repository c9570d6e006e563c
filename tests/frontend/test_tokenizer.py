import json
import shutil
import tomllib
from pathlib import Path

import pytest
import tokenizers

from server.errors import LaunchError
from server.frontend.errors import TextError
from server.frontend.text.tokenizer import BUILT_IN_TEMPLATES, load_tokenizer

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A folder with tokenizer.json alone, as in Mistral's layout."""
    shutil.copy(tiny_folder / "tokenizer.json", tmp_path)
    return tmp_path


def write(folder, name, **content):
    (folder / name).write_text(json.dumps(content))


def rendered(folder, choice=None):
    template = load_tokenizer(folder, folder, choice).chat_template
    return template.render([], add_generation_prompt=True, variables={})


def test_only_tokenizer_json_is_needed(folder):
    tokenizer = load_tokenizer(folder, folder, None)
    assert tokenizer.decode(tokenizer.encode("héllo")) == "héllo"
    assert not (tokenizer.end_token_ids or tokenizer.sampling_defaults or tokenizer.chat_template)


def test_end_tokens_come_from_every_file(folder, tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    write(model, "config.json", eos_token_id=0, time_step_limit=float("inf"))
    write(model, "generation_config.json", eos_token_id=[2, 3])
    write(folder, "tokenizer_config.json", eos_token={"content": "</s>", "lstrip": False})
    assert load_tokenizer(model, folder, None).end_token_ids == {0, 2, 3, 257}


@pytest.mark.parametrize(("end", "ids"), [("</s>", {257}), (" <s>\n", {256}), ("\n\n", set())])
def test_the_token_that_ends_a_turn_is_found_in_the_template(folder, end, ids):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}END{% endfor %}</s>"
    write(folder, "tokenizer_config.json", chat_template=template.replace("END", end))
    tokenizer = load_tokenizer(folder, folder, None)
    assert (tokenizer.turn_end_ids, tokenizer.end_token_ids) == (ids, set())


def test_sampling_defaults(folder):
    write(folder, "generation_config.json", temperature=0.6, top_k=0, top_p=None, max_length=20)
    assert load_tokenizer(folder, folder, None).sampling_defaults == {"temperature": 0.6}


def test_do_sample_false_is_greedy_whatever_the_temperature(folder):
    write(folder, "generation_config.json", do_sample=False, temperature=0.6)
    assert load_tokenizer(folder, folder, None).sampling_defaults == {"temperature": 0}


def test_config_json_has_the_defaults_only_without_a_generation_config(folder):
    write(folder, "config.json", do_sample=False, repetition_penalty=1.3)
    defaults = load_tokenizer(folder, folder, None).sampling_defaults
    assert defaults == {"temperature": 0, "repetition_penalty": 1.3}
    write(folder, "generation_config.json", top_p=0.5)
    assert load_tokenizer(folder, folder, None).sampling_defaults == {"top_p": 0.5}


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
@pytest.mark.parametrize(
    "keys", [{"no_repeat_ngram_size": 3, "top_h": 0.4}, {"forced_bos_token_id": 0}, {"top_p": 1.5}]
)
def test_generation_keys_that_cannot_be_applied_are_refused_by_name(folder, name, keys):
    write(folder, name, num_beams=1, min_length=0, temperature=0.5, **keys)
    cleared = dict.fromkeys(keys)
    with pytest.raises(LaunchError) as caught:
        load_tokenizer(folder, folder, None)
    assert json.loads(str(caught.value).split("'")[-2]) == cleared
    tokenizer = load_tokenizer(folder, folder, None, config_overrides=cleared)
    assert tokenizer.sampling_defaults == {"temperature": 0.5}
    assert not load_tokenizer(folder, folder, None, generates=False).sampling_defaults


def test_the_keys_of_published_generation_configs_are_accepted(folder):
    applied = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05, "presence_penalty": 1.5}
    harmless = {"max_length": 4096, "max_new_tokens": 2048, "use_cache": True, "pad_token_id": 0}
    neutral = {"typical_p": 1.0, "bad_words_ids": None, "length_penalty": 1.0, "num_beams": 1}
    write(folder, "generation_config.json", do_sample=True, **applied, **harmless, **neutral)
    assert load_tokenizer(folder, folder, None).sampling_defaults == applied


@pytest.mark.parametrize("has_vocabulary", [False, True])
@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize("has_defaults", [False, True])
def test_each_part_that_a_folder_lacks_comes_from_the_previous_tokenizer(
    folder, tmp_path_factory, has_vocabulary, has_template, has_defaults
):
    write(folder, "tokenizer_config.json", bos_token="<s>", chat_template="{{ bos_token }}old")
    write(folder, "generation_config.json", top_k=1, eos_token_id=7)
    previous, new = load_tokenizer(folder, folder, None), tmp_path_factory.mktemp("new")
    end = previous.backend.id_to_token(7)
    write(new, "config.json", eos_token_id=0)
    if has_vocabulary:
        saved = json.loads((folder / "tokenizer.json").read_text())
        saved["model"]["vocab"] |= {end: 8, previous.backend.id_to_token(8): 7}
        write(new, "tokenizer.json", **saved)
        write(new, "tokenizer_config.json", bos_token="</s>")
    if has_template:
        (new / "chat_template.jinja").write_text("{{ bos_token }}new")
    if has_defaults:
        write(new, "generation_config.json", top_p=0.5, eos_token_id=9)
    shutil.rmtree(folder)

    tokenizer = load_tokenizer(new, new, None, previous=previous)
    end_id, bos = (8, "</s>") if has_vocabulary else (7, "<s>")
    assert tokenizer.encode(end) == [end_id]
    assert tokenizer.chat_template.render([], True, {}) == bos + ("new" if has_template else "old")
    assert tokenizer.sampling_defaults == ({"top_p": 0.5} if has_defaults else {"top_k": 1})
    assert tokenizer.end_token_ids == {0, 9 if has_defaults else end_id}


def test_the_template_that_a_flag_names_outlasts_its_file(folder):
    (path := folder / "mine.jinja").write_text("flag")
    previous = load_tokenizer(folder, folder, str(path))
    path.rename(folder / "chat_template.jinja").write_text("new")
    assert (
        load_tokenizer(folder, folder, str(path), previous=previous).chat_template.source == "flag"
    )


def test_saved_truncation_and_padding_are_off(folder):
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=64)
    saved.save(str(folder / "tokenizer.json"))
    assert len(load_tokenizer(folder, folder, None).encode("0123456789")) == 10


def test_which_template_is_used(folder):
    write(folder, "special_tokens_map.json", bos_token="<s>")
    write(folder, "tokenizer_config.json", chat_template="{{ bos_token }}config")
    assert rendered(folder) == "<s>config"
    named = [{"name": "default", "template": "listed"}, {"name": "rag", "template": "named"}]
    write(folder, "tokenizer_config.json", chat_template=named)
    assert (rendered(folder), rendered(folder, "rag")) == ("listed", "named")
    (folder / "chat_template.jinja").write_text("file")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("additional")
    assert (rendered(folder), rendered(folder, "tools")) == ("file", "additional")
    (folder / "mine.jinja").write_text("flag")
    assert rendered(folder, str(folder / "mine.jinja")) == "flag"
    with pytest.raises(LaunchError, match=r"--chat-template 'chatml'.*default, rag, tools"):
        rendered(folder, "chatml")


def test_a_built_in_template_is_found_by_name_unless_a_file_has_that_name(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert rendered(folder, "qwen3-reranker").startswith("<|im_start|>system\nJudge whether")
    with pytest.raises(LaunchError, match=r"built-in template \(qwen3-reranker\)"):
        rendered(folder, "configs/qwen3-reranker.jinja")
    (folder / "qwen3-reranker").write_text("mine")
    assert rendered(folder, "qwen3-reranker") == "mine"


def test_the_built_in_templates_are_package_data():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    (pattern,) = project["tool"]["setuptools"]["package-data"]["server.frontend.text"]
    assert set(BUILT_IN_TEMPLATES.parent.glob(pattern)) == set(BUILT_IN_TEMPLATES.iterdir())


def test_files_from_windows_read_like_clean_ones(folder):
    write(folder, "config.json", eos_token_id=5)
    (folder / "chat_template.jinja").write_text("a\n{% if true %}\nb\n{% endif %}")
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert rendered(folder) == "a\nb\n"
    assert load_tokenizer(folder, folder, None).end_token_ids == {5}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", LFS_POINTER, "git lfs pull"),
        ("tokenizer.json", b'{"model": ', "--tokenizer-path"),
        ("tokenizer.json", b"\xff\xfe", "not UTF-8"),
        ("tokenizer_config.json", b"{", "not valid"),
        ("generation_config.json", b'{"eos_token_id": "end"}', "eos_token_id"),
        ("config.json", LFS_POINTER, "git lfs pull"),
        ("chat_template.jinja", b"\n{% if %}", "line 2"),
        ("chat_template.jinja", b"{{ messages | no_such_filter }}", "no_such_filter"),
        ("chat_template.jinja", b"{{ ''.__class__.__mro__ }}", "unsafe"),
        ("chat_template.jinja", b"{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(folder, name, content, words):
    (folder / name).write_bytes(content)
    with pytest.raises(LaunchError) as caught:
        load_tokenizer(folder, folder, None)
    assert str(folder / name) in str(caught.value)
    assert words in str(caught.value)


def test_a_greedy_model_may_have_sampling_keys_that_are_never_used(folder):
    write(folder, "generation_config.json", do_sample=False, top_p=7, typical_p=0.5)
    assert load_tokenizer(folder, folder, None).sampling_defaults == {"temperature": 0}


def test_a_missing_tokenizer(tmp_path):
    with pytest.raises(LaunchError, match=r"no tokenizer\.json.*--tokenizer-path"):
        load_tokenizer(tmp_path, tmp_path, None)
    write(tmp_path, "config.json", eos_token_id=2)
    tokenizer = load_tokenizer(tmp_path, tmp_path, None, required=False)
    assert (tokenizer.end_token_ids, tokenizer.token_bytes(1)) == ({2}, b"")
    with pytest.raises(TextError, match="no tokenizer"):
        tokenizer.encode("a")
