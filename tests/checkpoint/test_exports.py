"""Folders as trainers export them: served as a clean one is, or refused for the real cause."""

import logging

import pytest
import torch
from transformers import AutoModelForCausalLM

from server.errors import LaunchError
from tests.support.editing import Q, described, edit_config, edit_tensors, take_tensors, to_pickle
from tests.support.models import save_model, tiny_model
from tests.support.reference import LONG_PROMPT, assert_folder_matches

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    "name", ["FSDPLlamaForCausalLM", "AutoModelForCausalLMWithValueHead", "OptimizedModule"]
)
def test_the_class_name_of_a_wrapper_is_seen_through(folder, resolve, name):
    clean = resolve(folder).weights.plan
    edit_config(folder, architectures=[name])
    assert resolve(folder).weights.plan == clean


@pytest.mark.parametrize("prefix", ["", "pretrained_model.", "_forward_module.model."])
def test_a_value_head_is_skipped_and_named(folder, tiny, caplog, prefix):
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[prefix + name] = tensors.pop(name)
        tensors["v_head.summary.weight"] = torch.ones(1, 64)
    with caplog.at_level(logging.INFO):
        assert_folder_matches(folder, tiny)
    assert "Skipped v_head.summary.weight" in caplog.text


def test_an_adapter_saved_inside_the_model_is_the_cause(folder, resolve):
    with edit_tensors(folder) as tensors:
        tensors[Q.replace("weight", "base_layer.weight")] = tensors.pop(Q)
        tensors[Q.replace("weight", "lora_A.default.weight")] = torch.ones(4, 64)
    with pytest.raises(LaunchError, match=r"unmerged adapter.*merge_and_unload"):
        resolve(folder)


@pytest.mark.parametrize(
    "names",
    [
        ["global_step40/", "zero_to_fp32.py"],
        ["zero_pp_rank_0_mp_rank_00_model_states.pt", "zero_pp_rank_1_mp_rank_00_model_states.pt"],
        ["__0_0.distcp", ".metadata"],
        ["pytorch_model_fsdp_0/"],
        ["model_world_size_2_rank_0.pt", "optim_world_size_2_rank_0.pt"],
    ],
)
def test_files_of_each_rank_are_no_model_and_do_not_hide_one(folder, resolve, names):
    for name in names:
        (folder / name).mkdir() if name.endswith("/") else (folder / name).touch()
    path = to_pickle(folder, "gathered.pt")
    assert resolve(folder).weights.checkpoints[0].selection.names == (path.name,)
    path.unlink()
    with pytest.raises(LaunchError, match=r"never gathered.*zero_to_fp32"):
        resolve(folder)


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {name: torch.empty(0) for name in tensors},
        lambda tensors: tensors | {Q: torch.empty(0)},
        lambda tensors: {name: tensor.flatten() for name, tensor in tensors.items()},
        lambda tensors: {"model._fsdp_wrapped_module._flat_param": torch.ones(9)},
    ],
)
def test_tensors_that_were_never_gathered(folder, resolve, change, pickled):
    with edit_tensors(folder) as tensors:
        changed = change(dict(tensors))
        tensors.clear()
        tensors.update(changed)
    if pickled:
        torch.save(take_tensors(folder), folder / "pytorch_model.bin")
    with pytest.raises(LaunchError, match=r"never gathered.*merge-weights"):
        described(resolve(folder))


def test_scaling_pasted_beside_rope_parameters_keeps_the_theta(tmp_path, caplog):
    model = tiny_model(rope_parameters=YARN | {"rope_theta": 5e5}, max_position_embeddings=1024)
    plain = {"rope_type": "default", "rope_theta": 5e5}
    edit_config(save_model(model, tmp_path), rope_parameters=plain, rope_scaling=YARN)
    assert_folder_matches(tmp_path, model, LONG_PROMPT)
    assert "both rope_scaling and rope_parameters" in caplog.text


def test_dynamic_rope_is_served_within_the_trained_length(folder, resolve):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 5e5}
    edit_config(folder, rope_parameters=rope, max_position_embeddings=len(LONG_PROMPT) + 1)
    assert_folder_matches(folder, AutoModelForCausalLM.from_pretrained(folder), LONG_PROMPT)
    with pytest.raises(LaunchError, match="past the 601 positions"):
        resolve(folder, context_length=602)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("dual_chunk_attention_config", {"chunk_size": 128, "local_size": 20}),
        ("sliding_window", 128),
        ("attention_chunk_size", 128),
        ("llama_4_scaling", {"beta": 0.1, "original_max_position_embeddings": 128}),
    ],
)
def test_a_key_that_matters_past_some_length_shortens_the_context(folder, resolve, key, value):
    whole = resolve(folder).config.max_positions
    edit_config(folder, **{key: value})
    assert resolve(folder).config.max_positions == 128
    with pytest.raises(LaunchError, match=f"past the 128 positions .* {key}"):
        resolve(folder, context_length=129)
    assert resolve(folder, json_model_override_args={key: None}).config.max_positions == whole


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("final_logit_softcapping", 30.0),
        ("is_causal", False),
        ("attention_multiplier", 1),
        ("use_qk_norm", True),
        ("dual_chunk_attention_config", {"local_size": 20}),
        ("rope_scaling", {"type": "dynamic", "alpha": 1000}),
        ("auto_map", {"AutoModelForCausalLM": "mine.Model"}),
    ],
)
def test_a_key_that_is_not_applied_is_refused_until_it_is_cleared(
    tiny_folder, folder, resolve, caplog, key, value
):
    edit_config(folder, ["rope_parameters"], **{key: value})
    with pytest.raises(LaunchError, match=f"""sets {key}, .*'{{"{key}": null}}'"""):
        resolve(folder)
    resolve(folder, json_model_override_args={key: None})
    resolve(tiny_folder, speculative_draft_model_path=folder)  # a draft cannot change an answer
    assert not caplog.messages


def test_an_unknown_key_counts_only_beside_custom_code(folder, resolve):
    edit_config(folder, my_gain=3, auto_map={"AutoConfig": "mine.Config"})
    resolve(folder)
    edit_config(folder, auto_map={"AutoModelForCausalLM": "mine.Model"})
    with pytest.raises(LaunchError, match=r"may read my_gain\."):
        resolve(folder)


def test_the_extra_keys_of_published_qwen_configs(tmp_path, resolve):
    """`attn_factor` is DeepSeek-R1-0528-Qwen3-8B's, and cancels YaRN's own scale."""
    rope = YARN | {"factor": 4.0, "attn_factor": 0.8782488562869419}
    keys = {"use_qk_norm": True, "output_gate_type": "swish", "sliding_window": 16}
    edit_config(save_model(tiny_model("qwen3"), tmp_path), rope_parameters=rope, **keys)
    config = resolve(tmp_path).config
    assert config.max_positions > 16
    assert config.rope.attention_factor == pytest.approx(1)
