"""What an adapter's config and header show, before any weight is read."""

import dataclasses
import json

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from launcher import Settings
from launcher.checkpoint.adapters.base_name import check_base_name
from launcher.checkpoint.adapters.folder import open_listed
from launcher.checkpoint.resolve import resolve
from launcher.wiring import checkpoint_options, run_without_ranks
from server.errors import LaunchError
from tests.support.adapters import tune
from tests.support.models import copy_checkpoint, tiny_model

WEIGHTS = "adapter_model.safetensors"
LLAMA = "meta-llama/Llama-3.1-8B"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(tuned, tmp_path):
    return copy_checkpoint(tuned["all"].folder, tmp_path / "adapter")


@pytest.fixture
def read(tiny_folder):
    def read(folder, **flags):
        settings = Settings(model_path=tiny_folder, lora_paths={"mine": folder}, **flags)
        options = checkpoint_options(settings)
        return open_listed(resolve(options), options.lora.paths.items())

    return read


def edit_config(folder, **keys):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora, for DoRA"),
        ({"modules_to_save": ["norm"]}, "norm.weight, which is not a LoRA matrix"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "pissa, which changes the base"),
    ],
)
def test_what_is_more_than_a_low_rank_term_is_refused(tiny, tmp_path, read, config, cause):
    with pytest.raises(LaunchError, match=f"The adapter mine: .*{cause}"):
        read(tune(tiny, tmp_path, **config).folder)


@pytest.mark.parametrize(
    ("other", "sign"),
    [
        ({"hidden_size": 32}, r"q_proj is \[64, 32\], not \[64, 64\]"),
        ({"num_hidden_layers": 3}, r"layers\.2\..*the model lacks"),
        ({"num_hidden_layers": 1}, r"layers end before layers\.1"),
    ],
)
def test_a_wrong_base_is_named(tmp_path, read, other, sign):
    tune(tiny_model(**other), tmp_path)
    edit_config(tmp_path, base_model_name_or_path="owner/other")
    with pytest.raises(LaunchError, match=f"{sign}.* another base model .* on owner/other"):
        read(tmp_path)


def test_a_base_of_the_same_shape_and_another_name_gets_a_warning(folder, read, caplog):
    edit_config(folder, base_model_name_or_path="owner/other")
    read(folder)
    assert "made for owner/other" in caplog.text


@pytest.mark.parametrize(
    ("named", "served", "outcome"),
    [
        (LLAMA, f"{LLAMA}-Instruct", "refused"),
        (f"{LLAMA}-Instruct", LLAMA, "refused"),
        ("meta-llama/Meta-Llama-3-8B", LLAMA, "refused"),
        ("/cache/models--Qwen--Qwen3-4B/snapshots/0a", "Qwen/Qwen3-4B-Instruct-2507", "refused"),
        (LLAMA, "/models/Llama-3.1-8B-Instruct", "warned"),
        (LLAMA, "/models/current", "warned"),
        (LLAMA, f"{LLAMA}-squeezed", "warned"),
        ("models/start", LLAMA, "warned"),
        (LLAMA, "/models/llama-3.1-8b/", "silent"),
        ("unsloth/Meta-Llama-3.1-8B-bnb-4bit", LLAMA, "silent"),
        (LLAMA, "RedHatAI/Meta-Llama-3.1-8B-quantized.w4a16", "silent"),
        ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", "silent"),
    ],
)
def test_the_name_of_the_base(tiny_folder, caplog, named, served, outcome):
    base = resolve(checkpoint_options(Settings(model_path=tiny_folder)))

    def check(**overrides):
        options = replace(base.options, model_path=served, config_overrides=overrides)
        commit = None if served.startswith("/") else "0a"
        check_base_name(named, dataclasses.replace(base, options=options, commit=commit))

    check(_name_or_path=None)
    if outcome == "refused":
        with pytest.raises(LaunchError, match=f"made for {named}, not {served}.*_name_or_path"):
            check()
    else:
        check()
    assert len(caplog.messages) == (outcome == "warned")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"r": 4}, "different saves"),
        ({"r": "eight"}, "adapter_config.json"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
    ],
)
def test_a_faulty_config(folder, read, keys, cause):
    edit_config(folder, **keys)
    with pytest.raises(LaunchError, match=cause):
        read(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{Q}.lora_B.weight": None}, "lacks lora_B"),
        ({f"{Q}.lora_A.weight": torch.empty(0)}, "ZeRO-3"),
        ({f"{Q}.lora_A.weight": torch.ones(8, 64).byte()}, "not as floats"),
        ({f"{Q}.base_layer.bias": torch.ones(64)}, "bias, which is not a LoRA matrix"),
    ],
)
def test_faulty_tensors(folder, read, changes, cause):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / WEIGHTS)
    with pytest.raises(LaunchError, match=cause):
        read(folder)


def test_missing_and_cut_files(folder, tiny_folder, read):
    (path := folder / WEIGHTS).write_bytes(path.read_bytes()[:-9])
    with pytest.raises(LaunchError, match=rf"The adapter mine: .*{WEIGHTS}"):
        read(folder)
    path.rename(folder / "adapter_model.bin")
    with pytest.raises(LaunchError, match=r"adapter_model\.bin is not read"):
        read(folder)
    with pytest.raises(LaunchError, match=r"has no adapter_config\.json"):
        read(tiny_folder)


def test_the_names_that_trainers_leave_are_seen_through(folder, read):
    clean = read(folder)[0][0].contents.modules.keys()
    tensors = {
        "module._orig_mod." + name.replace(".weight", ".default.weight"): tensor
        for name, tensor in load_file(folder / WEIGHTS).items()
    }
    save_file(tensors, folder / WEIGHTS)
    assert read(folder)[0][0].contents.modules.keys() == clean


def test_the_slots_follow_the_adapters_unless_the_flags_say_otherwise(tuned, read):
    assert read(tuned["all"].folder)[1].max_rank == 16
    folder = tuned["patterns"].folder
    assert read(folder)[1].max_rank == 17
    with pytest.raises(LaunchError, match=r"rank 17, and the slots hold 8.*--max-lora-rank 17"):
        read(folder, max_lora_rank=8)
    with pytest.raises(LaunchError, match="changes down_proj, up_proj, which --lora-target"):
        read(folder, lora_target_modules="qkv_proj")
    with pytest.raises(LaunchError, match="names w1, but the model has only q_proj"):
        read(folder, lora_target_modules="w1")


def test_a_dry_run_checks_and_lists_them(tiny_folder, tuned, capsys):
    paths = {"mine": tuned["head"].folder}
    run_without_ranks(Settings(model_path=tiny_folder, lora_paths=paths, dry_run=True))
    assert "mine: rank 2 on k_proj, lm_head, o_proj" in capsys.readouterr().out


def test_an_adapter_beside_the_weights_is_refused_unless_it_is_listed(
    tiny_folder, folder, tmp_path
):
    both = copy_checkpoint(tiny_folder, tmp_path / "both")
    for name in (WEIGHTS, "adapter_config.json"):
        (folder / name).rename(both / name)

    def start(**flags):
        resolve(checkpoint_options(Settings(model_path=both, **flags)))

    for flags in ({}, {"enable_lora": True}, {"lora_paths": {"other": folder}}):
        with pytest.raises(LaunchError, match="would not be applied"):
            start(**flags)
    start(lora_paths={"own": f"{both}/"})
    start(json_model_override_args={"adapter_config": None})
