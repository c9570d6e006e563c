"""However a model was saved, it gives transformers' log-probabilities."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from server.errors import LaunchError
from tests.support.editing import (
    EMBED,
    HEAD,
    INDEX,
    K,
    Q,
    add_mtp_layers,
    edit_config,
    edit_tensors,
    save_shards,
    shard,
    take_tensors,
    to_fp8,
    to_mistral,
    to_pickle,
)
from tests.support.engine import logprobs
from tests.support.library_fp8 import SCHEMES, save_fp8
from tests.support.models import reference_logprobs, save_model, tiny_model
from tests.support.reference import LONG_PROMPT, SHORT_PROMPT, assert_folder_matches


def as_saved(folder):
    """Leave the checkpoint as transformers wrote it."""


def sharded_without_index(folder):
    shard(folder, 3, index=False)


def sharded_pickles(folder):
    shard(folder, stem="pytorch_model", suffix=".bin")


def trainer_checkpoint(folder):
    def wrap(tensors):
        state = {f"module.{name}": tensor for name, tensor in tensors.items()}
        return {"state_dict": state, "optimizer": {"exp_avg": torch.ones(3)}, "step": 7}

    to_pickle(folder, "checkpoint.pt", wrap)
    torch.save({"exp_avg": torch.ones(3)}, folder / "optimizer.pt")
    (folder / "training_args.bin").write_bytes(b"arguments")


def pickled_views(folder):
    def wrap(tensors):
        wider = torch.cat([torch.ones(32, 5), tensors[K]], 1)
        return tensors | {Q: tensors[Q].T.contiguous().T, K: wider[:, 5:]}

    to_pickle(folder, wrap=wrap)


def compiled_with_leftovers(folder):
    tensors = {f"_orig_mod.{name}": tensor for name, tensor in take_tensors(folder).items()}
    tensors["_orig_mod.model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    save_file(tensors, folder / "model.safetensors")


def cluttered(folder):
    tensors = take_tensors(folder)
    stale = {name: tensor + 1 for name, tensor in tensors.items()}
    save_shards(folder, stale, 3, index=False)
    save_shards(folder, tensors, 2)
    (folder / "original").mkdir()
    for name in ("model", "consolidated", "original/consolidated"):
        save_file(stale, folder / f"{name}.safetensors")
    (folder / "._model-00001-of-00002.safetensors").write_bytes(b"\0\5\26\7")


def cluttered_without_index(folder):
    (folder / "._model.safetensors").write_bytes(b"\0\5\26\7")
    for name in ("model-00002-of-00003", "consolidated", "value_head"):
        save_file({Q: torch.ones(1)}, folder / f"{name}.safetensors")


def tensor_in_two_shards(folder):
    tensors = take_tensors(folder)
    save_file(tensors | {Q: tensors[Q] + 1}, folder / "b.safetensors")
    save_file({Q: tensors[Q]}, folder / "a.safetensors")
    weight_map = dict.fromkeys(tensors, "b.safetensors") | {Q: "a.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def stale_index(folder):
    (folder / INDEX).write_text(json.dumps({"weight_map": {Q: "model-1-of-9.safetensors"}}))


def unaligned(folder):
    content = (folder / "model.safetensors").read_bytes()
    length = int.from_bytes(content[:8], "little")
    header = (length + 1).to_bytes(8, "little") + content[8 : 8 + length] + b" "
    (folder / "model.safetensors").write_bytes(header + content[8 + length :])


def old_config_with_nulls(folder):
    nulls = dict.fromkeys(["head_dim", "rope_scaling", "attention_bias", "quantization_config"])
    edit_config(folder, ["rope_parameters", "dtype"], torch_dtype="float32", **nulls)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        shard,
        sharded_without_index,
        to_pickle,
        sharded_pickles,
        trainer_checkpoint,
        pickled_views,
        to_mistral,
        add_mtp_layers,
        compiled_with_leftovers,
        cluttered,
        cluttered_without_index,
        tensor_in_two_shards,
        stale_index,
        unaligned,
        old_config_with_nulls,
    ],
)
def test_folders_as_people_have_them(folder, tiny, change, mapped):
    change(folder)
    assert_folder_matches(folder, tiny, mapped=mapped)


def test_a_leftover_key_is_refused_until_it_is_cleared(folder, tiny):
    edit_config(folder, rope_interleaved=True)  # nanotron's export has already reordered the rows
    with pytest.raises(LaunchError, match="sets rope_interleaved"):
        assert_folder_matches(folder, tiny)
    assert_folder_matches(folder, tiny, json_model_override_args={"rope_interleaved": None})


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (as_saved, {"load_format": "safetensors"}),
        (unaligned, {"weight_loader_disable_mmap": True}),
        (pickled_views, {"weight_loader_disable_mmap": True}),
        (shard, {"load_format": "fastsafetensors"}),
        (sharded_pickles, {"load_format": "pt"}),
        (pickled_views, {"load_format": "npcache"}),
        (to_mistral, {"load_format": "mistral"}),
    ],
)
def test_formats_and_readers(folder, tiny, tmp_path, change, settings):
    change(folder)
    assert_folder_matches(folder, tiny, cache_dir=tmp_path / "cache", **settings)


def test_npcache_keeps_bf16_and_follows_its_source(tmp_path):
    folder, settings = tmp_path / "model", {"load_format": "npcache", "cache_dir": tmp_path}
    for seed in (1, 2):
        model = tiny_model(seed=seed)
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16().float()
        save_model(model, folder)
        to_pickle(folder, wrap=lambda tensors: {k: v.bfloat16() for k, v in tensors.items()})
        for mapped in (False, True):  # converts, then reads what was converted
            assert_folder_matches(folder, model, mapped=mapped, **settings)


def test_mistral_in_both_layouts(tmp_path):
    model = tiny_model("mistral", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    folder = save_model(model, tmp_path / "model")
    assert_folder_matches(folder, model, LONG_PROMPT)
    to_mistral(folder, sliding_window=1024)
    shutil.move(folder / "consolidated.safetensors", folder / "model.safetensors")
    shard(folder, stem="consolidated")
    assert_folder_matches(folder, model, LONG_PROMPT, context_length=1024)


def test_dummy_weights_follow_the_seed(folder):
    take_tensors(folder)
    a, b, c = (
        logprobs(folder, SHORT_PROMPT, load_format="dummy", random_seed=n) for n in (1, 1, 2)
    )
    assert torch.equal(a, b)
    assert not torch.allclose(a, c)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 6.0},
        {"rope_type": "yarn", "factor": 16.0},
        {"rope_type": "yarn", "factor": 16.0, "mscale": 2.0, "mscale_all_dim": 1.0},
        {"rope_type": "yarn", "factor": 16.0, "attention_factor": 0.8, "beta_fast": 8.0},
    ],
)
def test_every_spelling_of_rope_at_long_positions(tmp_path, rope):
    if rope["rope_type"] in ("llama3", "yarn"):
        rope = rope | {"original_max_position_embeddings": 256}
    model = tiny_model(rope_parameters=rope | {"rope_theta": 500000.0})
    folder = save_model(model, tmp_path / "model")
    assert_folder_matches(folder, model, LONG_PROMPT)
    oldest = {key.removeprefix("rope_"): value for key, value in rope.items()}
    for scaling in (rope, oldest):
        edit_config(folder, ["rope_parameters"], rope_theta=500000, rope_scaling=scaling)
        assert_folder_matches(folder, model, LONG_PROMPT)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_head_size_that_is_not_hidden_size_over_heads(tmp_path, family):
    model = tiny_model(family, head_dim=24, attention_bias=True)
    assert_folder_matches(save_model(model, tmp_path / "model"), model)


@pytest.mark.parametrize("names", [[EMBED], [HEAD], [EMBED, HEAD]])
def test_tied_embeddings_under_either_name_or_both(tmp_path, names):
    model = tiny_model(tie_word_embeddings=True)
    folder = save_model(model, tmp_path / "model")
    with edit_tensors(folder) as tensors:
        table = tensors.pop(EMBED)
        tensors.update({name: table.clone() for name in names})
    assert_folder_matches(folder, model, mapped=True)


def test_a_tied_flag_over_a_head_that_differs(folder, tiny):
    edit_config(folder, tie_word_embeddings=True)
    assert_folder_matches(folder, tiny)


def test_mixed_dtypes(folder):
    model = tiny_model()
    with edit_tensors(folder) as tensors:
        for name, dtype in [(Q, torch.bfloat16), (K, torch.float16), (HEAD, torch.float64)]:
            tensors[name] = tensors[name].to(dtype)
        model.load_state_dict(tensors)
    assert_folder_matches(folder, model, mapped=True)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_weights_are_refused_by_name(folder, value):
    with edit_tensors(folder) as tensors:
        tensors[K][3, 5] = value
    with pytest.raises(LaunchError, match=K):
        logprobs(folder, SHORT_PROMPT)


@pytest.mark.parametrize("style", ["fp8", "compressed-tensors"])
@pytest.mark.parametrize("strategy", ["tensor", "channel", "block"])
def test_fp8(tmp_path, style, strategy):
    model = tiny_model(hidden_size=160, intermediate_size=272)  # partial blocks, on both axes
    folder = save_model(model, tmp_path / "model")
    model.load_state_dict(to_fp8(folder, style, strategy))
    assert_folder_matches(folder, model, mapped=True)


def assert_within_bf16_noise(folder, model, tokens):
    """The library restores its weights in bf16, where we keep the product exact."""
    ours = logprobs(folder, tokens, dtype="float32")
    theirs = reference_logprobs(model.float(), tokens)
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 1e-3


@pytest.mark.parametrize("strategy", SCHEMES)
def test_fp8_written_by_the_library(tmp_path, strategy):
    source = save_model(tiny_model(hidden_size=160, intermediate_size=272), tmp_path / "source")
    assert_within_bf16_noise(
        tmp_path / "fp8", save_fp8(source, tmp_path / "fp8", strategy), SHORT_PROMPT
    )


@pytest.mark.exhaustive
def test_smollm2_quantized_by_the_library(smollm2_folder, tmp_path):
    model = save_fp8(smollm2_folder, tmp_path, "block")
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokens = tokenizer.encode("The kernel reads a file ahead of the program that maps it.").ids
    assert_within_bf16_noise(tmp_path, model, tokens)
