"""Each refusal names the file, the cause and the remedy, and comes from the headers alone."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from server.errors import LaunchError
from tests.support.editing import (
    EMBED,
    HEAD,
    INDEX,
    K,
    Q,
    edit_config,
    edit_tensors,
    shard,
    take_tensors,
    to_fp8,
    to_mistral,
    to_pickle,
)

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture
def refused(resolve, folder):
    def refused(*phrases, model=folder, **settings):
        with pytest.raises(LaunchError, match=".*".join(map(re.escape, phrases))):
            resolve(model, **settings)

    return refused


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_git_lfs_pointer(folder, refused, name):
    take_tensors(folder)
    (folder / name).write_bytes(LFS_POINTER)
    refused(name, "Git LFS pointer", "git lfs pull")


@pytest.mark.parametrize("length", [0, 100, -100])
@pytest.mark.parametrize("pickled", [False, True])
def test_truncated_file(folder, refused, length, pickled):
    path = to_pickle(folder) if pickled else folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    refused(path.name, "truncated", "again")


@pytest.mark.parametrize("index", [True, False])
def test_missing_shard(folder, refused, index):
    name = shard(folder, 3, index=index)[1]
    (folder / name).unlink()
    refused(name, "is missing", "again")


def test_shards_of_different_saves(folder, refused):
    name = shard(folder)[0]
    save_file({"other": torch.ones(1)}, folder / name)
    refused(name, "lacks lm_head.weight", "again")


def test_two_complete_sets_and_no_index(folder, refused, tiny_folder):
    shard(folder, index=False)
    shutil.copy(tiny_folder / "model.safetensors", folder)
    refused("more than one set", "model-00001-of-00002.safetensors, model.safetensors", "Move")


@pytest.mark.parametrize("target", ["../model.safetensors", "/model.safetensors"])
def test_index_that_points_outside(folder, refused, target):
    (folder / INDEX).write_text(json.dumps({"weight_map": {Q: target}}))
    refused(INDEX, "outside its folder", target)


@pytest.mark.parametrize("name", [K, EMBED, "model.layers.1.mlp.up_proj.weight"])
def test_missing_tensor(folder, refused, name):
    with edit_tensors(folder) as tensors:
        del tensors[name]
    refused(str(folder), f"lack {name}", "same model")


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("model.layers.2.input_layernorm.weight", torch.ones(64), "has no place for"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(64), "has no place for"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", torch.ones(1), "Merge the LoRA"),
        (f"module.{Q}", torch.ones(64, 64), "repeats"),
        (K, torch.ones(64, 32), "shape [64, 32], but config.json calls for [32, 64]"),
        (Q, torch.ones(64, 64, dtype=torch.int8), "the type int8"),
        (Q, torch.ones(64, 64).to(torch.float8_e4m3fn), "no weight_scale"),
    ],
)
def test_tensor_that_does_not_fit(folder, refused, name, tensor, cause):
    with edit_tensors(folder) as tensors:
        tensors[name] = tensor
    refused(f"{name} in {folder / 'model.safetensors'}")
    refused(cause)


def test_untied_model_with_no_head(folder, refused):
    with edit_tensors(folder) as tensors:
        del tensors[HEAD]
    refused("no head", "tie_word_embeddings")


def compressed(**weights):
    groups = {"group_0": {"weights": weights}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "LlamaBidirectionalModel"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type 'longrope'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "no factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "by layer type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fp8 e5m2"),
        ({"quantization_config": {"quant_method": "fp8", "expert_dtype": "fp4"}}, "fp4 experts"),
        (compressed(type="int", num_bits=8, symmetric=False), "asymmetric int8"),
        (compressed(type="float", num_bits=8, symmetric=False), "asymmetric"),
    ],
)
def test_config_that_we_cannot_run(folder, refused, changes, cause):
    edit_config(folder, **changes)
    refused("config.json", cause)


@pytest.mark.parametrize("text", ["", "{", "[]"])
def test_config_that_is_no_object(folder, refused, text):
    (folder / "config.json").write_text(text)
    refused("config.json", "JSON", "Correct it")


def test_no_config(folder, refused):
    (folder / "config.json").unlink()
    refused("has no config.json")


def test_fp8_whose_scales_cannot_be_placed(folder, refused):
    to_fp8(folder, "fp8", "block", (16, 16))
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    refused(f"{Q}_scale_inv", "not per tensor, per channel or per block")
    edit_config(folder, ["quantization_config"])
    refused(Q, "is FP8", "no quantization_config")


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float8_e4m3fn"])
def test_fp8_whose_scales_are_not_plain_numbers(folder, refused, dtype):
    to_fp8(folder, "fp8", "channel")
    with edit_tensors(folder) as tensors:
        tensors[f"{Q}_scale"] = tensors[f"{Q}_scale"].to(getattr(torch, dtype))
    refused(f"{Q}_scale", f"has the type {dtype}")


def test_lora_adapter(folder, refused):
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base"}')
    refused("LoRA adapter", "Merge it into owner/base")


def test_gguf(folder, refused):
    path = (folder / "model.safetensors").rename(folder / "model.gguf")
    refused("model.gguf", "GGUF is not supported")
    refused("model.gguf", "GGUF is not supported", model=path)


def test_pickle_from_before_the_zip_format(folder, refused):
    to_pickle(folder, _use_new_zipfile_serialization=False)
    refused("pytorch_model.bin", "before 1.6", "Convert")


def test_mistral_with_experts(folder, refused):
    to_mistral(folder, moe={"num_experts": 8})
    refused("params.json", "moe", "dense")


def test_paths_that_hold_no_model(folder, refused, tmp_path):
    refused("does not exist", f"Did you mean {folder}?", model=f"{folder}l")
    refused("does not exist", "owner/model", model="no-such-folder")
    refused("does not exist", "owner/model", model="./no/such")
    refused("is a file", f"such as {folder}", model=folder / "model.safetensors")
    refused("has no weights", "--load-format dummy", model=tmp_path)
    refused("--tokenizer-path", "does not exist", tokenizer_path=tmp_path / "x")


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        ({"tp_size": 3}, ["--tp-size 3", "Use one of 1, 2, 4."]),
        ({"context_length": 4097}, ["--context-length 4097", "4096 positions"]),
        ({"quantization": "hqq"}, ["--quantization hqq", "awq, gptq, compressed-tensors, fp8"]),
        ({"quantization": "fp8"}, ["--quantization fp8", "not quantized"]),
        ({"load_format": "pt"}, ["--load-format pt", "model.safetensors", "auto"]),
        ({"load_format": "mistral"}, ["params.json", "auto"]),
        ({"draft_model_idx": 0, "dry_run": True}, ["NEXTN serves the MTP layer of a Qwen3.5"]),
    ],
)
def test_settings_that_the_model_cannot_meet(refused, settings, phrases):
    refused(*phrases, **settings)


def test_fastsafetensors_without_the_extra(refused, monkeypatch):
    monkeypatch.setattr("launcher.checkpoint.resolve.find_spec", lambda name: None)
    refused("launch-server[fastsafetensors]", load_format="fastsafetensors")
