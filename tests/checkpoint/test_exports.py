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
    ("key", "value", "words"),
    [
        ("dual_chunk_attention_config", {"chunk_size": 300, "local_size": 20}, "past 300 tokens"),
        ("sliding_window", 128, "past 128 tokens"),
        ("final_logit_softcapping", 30.0, "not applied"),
        ("is_causal", False, "not applied"),
        ("auto_map", {"AutoModelForCausalLM": "mine.Model"}, "never run"),
    ],
)
def test_a_key_that_is_not_applied_is_named(folder, resolve, caplog, key, value, words):
    edit_config(folder, rope_interleaved=False, logit_scale=1.0, attention_chunk_size=4096)
    resolve(folder)
    assert not caplog.messages
    edit_config(folder, **{key: value})
    resolve(folder)
    (warning,) = caplog.messages
    assert key in warning.partition("config.json")[2]
    assert words in warning
