"""What a folder's files say about its use, and what is refused by name."""

import pytest

from launcher.checkpoint.report import dry_run_report
from server.errors import LaunchError
from tests.support import engine
from tests.support.editing import edit_config, edit_tensors
from tests.support.fake_hub import NAME
from tests.support.pooling import write_json, write_modules

POOLING = "1_Pooling/config.json"
INPUTS = "sentence_bert_config.json"
MEAN = {"pooling_mode": "mean"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (POOLING, {"pooling_mode": "cls"}, "pooling cls"),
        (POOLING, {"pooling_mode": ["mean", "max"]}, "pooling mean and max"),
        (POOLING, {"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        (POOLING, MEAN | {"include_prompt": False}, "include_prompt"),
        ("modules.json", {}, "modules.json is not as expected"),
        ("modules.json", [{"type": "custom_st.Transformer"}], "custom_st.Transformer"),
        (INPUTS, {"do_lower_case": True}, "do_lower_case"),
        (INPUTS, {"config_args": {"is_causal": False}}, "is_causal"),
        (INPUTS, {"tokenizer_args": {"add_eos_token": True, "padding_side": "left"}}, "token, wh"),
        (INPUTS, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "no prompt 'x'"),
    ],
)
def test_a_file_that_cannot_be_honoured(folder, name, content, cause):
    write_json(folder / name, content)
    with pytest.raises(LaunchError, match=cause):
        engine.plan_for(folder)


@pytest.mark.parametrize(
    "changes",
    [{"is_causal": False}, {"use_bidirectional_attention": True}, {"auto_map": {"AutoModel": "a"}}],
)
def test_attention_that_may_not_be_causal(folder, changes):
    edit_config(folder, **changes)
    with pytest.raises(LaunchError, match=f"{next(iter(changes))}"):
        engine.plan_for(folder)
    assert engine.plan_for(folder, json_model_override_args=dict.fromkeys(changes))


def test_other_modules(folder):
    write_modules(folder, Pooling=MEAN, Dense={}, Normalize=None)
    with pytest.raises(LaunchError, match="Dense"):
        engine.plan_for(folder)
    write_modules(folder, LogitScore={"true_token_id": 1, "false_token_id": 2})
    with pytest.raises(LaunchError, match="Leave out --is-embedding"):
        engine.plan_for(folder, is_embedding=True)


def test_a_folder_with_no_head_and_no_modules_needs_the_flag(folder):
    (folder / "modules.json").unlink()
    with pytest.raises(LaunchError, match="--is-embedding"):
        engine.plan_for(folder)
    assert engine.plan_for(folder, is_embedding=True).config.head == "none"


@pytest.mark.parametrize("name", ["embed_tokens.weight", "norm.weight"])
def test_verification_names_a_damaged_weight_though_no_head_reads_it(folder, name):
    edit_config(folder, tie_word_embeddings=True)
    with edit_tensors(folder) as tensors:
        tensors[name][3] = float("nan")
    with pytest.raises(LaunchError, match=f"{name} .* not finite"):
        engine.load(engine.plan_for(folder), mapped=True)


def test_a_hub_model_brings_its_modules(folder, hub, resolve):
    write_modules(folder, Pooling=MEAN)
    hub.publish(folder)
    checkpoint = resolve(NAME)
    task = checkpoint.task
    assert (task.pooling, task.normalize, task.prompts["query"]) == ("mean", False, "Query: ")
    assert "embed, mean pooling" in dry_run_report(checkpoint)
