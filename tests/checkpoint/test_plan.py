import codecs
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from launcher.checkpoint.formats.names import TensorNames
from launcher.checkpoint.report import dry_run_report
from server.errors import LaunchError
from tests.support.editing import (
    EMBED,
    HEAD,
    add_mtp_layers,
    described,
    edit_config,
    edit_tensors,
    shard,
    to_fp8,
    to_mistral,
    to_pickle,
)
from tests.support.models import save_model, tiny_model


def parameters(plan, rank=0):
    return {parameter.name: parameter for parameter in plan.ranks[rank]}


def test_parameters_come_in_the_order_of_use(tiny_folder, resolve):
    layer = ["attention_norm", "qkv", "o", "mlp_norm", "gate_up", "down"]
    names = ["embed", *(f"layers.{n}.{name}" for n in (0, 1) for name in layer), "norm", "head"]
    assert list(parameters(resolve(tiny_folder).weights.plan)) == [
        f"{name}.weight" for name in names
    ]


@pytest.mark.parametrize("tp_size", [1, 2, 4])
def test_the_ranks_cover_each_tensor(tmp_path, resolve, tp_size):
    folder = save_model(tiny_model(attention_bias=True, mlp_bias=True), tmp_path / "biased")
    stored = load_file(folder / "model.safetensors")
    reads = {name: torch.zeros(tensor.shape) for name, tensor in stored.items()}
    for rank in resolve(folder, tp_size=tp_size).weights.plan.ranks:
        for piece in (piece for parameter in rank for piece in parameter.pieces):
            reads[piece.source.name][tuple(slice(*span) for span in piece.spans)] += 1
    for name, count in reads.items():
        copies = max(1, tp_size // 2) if "k_proj" in name or "v_proj" in name else 1
        is_whole = "norm" in name or name.endswith(("o_proj.bias", "down_proj.bias"))
        assert count.unique().tolist() == [tp_size if is_whole else copies], name


def test_a_rank_holds_the_kv_head_of_its_query_heads(tiny_folder, resolve):
    plan = resolve(tiny_folder, tp_size=4).weights.plan
    keys = [parameters(plan, rank)["layers.0.qkv.weight"].pieces[1].rows for rank in range(4)]
    assert keys == [(0, 16), (0, 16), (16, 32), (16, 32)]


@pytest.mark.parametrize(("dropped", "tied"), [(HEAD, True), (EMBED, True), (None, False)])
def test_the_headers_settle_whether_the_head_is_tied(folder, resolve, dropped, tied):
    edit_config(folder, tie_word_embeddings=True)
    with edit_tensors(folder) as tensors:
        tensors.pop(dropped, None)
    snapshot = resolve(folder)
    assert snapshot.config.tied_head == tied
    assert ("head.weight" not in parameters(snapshot.weights.plan)) == tied


@pytest.mark.parametrize("load_format", ["pt", "npcache"])
def test_a_pickle_that_shares_storage_stays_tied(folder, resolve, load_format):
    to_pickle(folder, wrap=lambda tensors: tensors | {HEAD: tensors[EMBED]})
    assert described(resolve(folder, load_format=load_format)).weights.plan.config.tied_head


@pytest.mark.parametrize(
    ("config", "flag", "dtype"),
    [
        ({"dtype": "bfloat16"}, "auto", "bfloat16"),
        ({"torch_dtype": "float16"}, "auto", "float16"),
        ({"dtype": None}, "auto", "float32"),
        ({"dtype": "bfloat16"}, "half", "float16"),
    ],
)
def test_dtype_is_the_flags_then_the_configs_then_the_files(folder, resolve, config, flag, dtype):
    edit_config(folder, ["dtype"], **config)
    assert resolve(folder, dtype=flag).weights.plan.dtype == dtype


@pytest.mark.parametrize(
    ("scaling", "positions"),
    [
        ({"type": "linear", "factor": 2}, 8192),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 4096}, 16384),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}, 4096),
        ({"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 1024}, 4096),
    ],
)
def test_rope_scaling_extends_the_context(folder, resolve, scaling, positions):
    edit_config(folder, ["rope_parameters"], rope_scaling=scaling)
    assert resolve(folder, context_length=positions).config.max_positions == positions


def test_json_saved_on_windows_reads_like_a_clean_one(folder, resolve):
    shard(folder)
    clean = resolve(folder).weights.plan
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert resolve(folder).weights.plan == clean


def test_auto_prefers_safetensors_then_bin_then_pt_then_mistral(folder, tiny_folder, resolve):
    to_mistral(folder)
    for name in ("config.json", "model.safetensors"):
        os.symlink(tiny_folder / name, folder / name)
    for name in ("pytorch_model.bin", "model.pt"):
        torch.save({}, folder / name)
    for name in ("model.safetensors", "pytorch_model.bin", "model.pt", "consolidated.safetensors"):
        assert [Path(file.path).name for file in resolve(folder).weights.files] == [name]
        (folder / name).unlink()


@pytest.mark.parametrize("prefix", ["model.mtp.layers.", "mtp.layers.", "model.mtp_layers."])
def test_draft_layers_are_dropped_unless_one_is_asked_for(folder, resolve, prefix):
    clean = list(parameters(resolve(folder).weights.plan))
    add_mtp_layers(folder, prefix)
    assert list(parameters(resolve(folder).weights.plan)) == clean
    names = TensorNames(draft=1)
    assert [bool(names.why_unused(f"{prefix}{n}.proj.weight")) for n in (0, 1)] == [True, False]
    assert names.canonical(f"{prefix}1.proj.weight") == "mtp.layers.0.proj.weight"


def test_dummy_needs_only_a_config(folder, resolve):
    shapes = {name: p.shape for name, p in parameters(resolve(folder).weights.plan).items()}
    (folder / "model.safetensors").unlink()
    edit_config(folder, quantization_config={"quant_method": "awq"})
    plan = resolve(folder, load_format="dummy").weights.plan
    assert {name: p.shape for name, p in parameters(plan).items()} == shapes
    assert (plan.files, plan.quantization) == ((), None)


def test_files_dated_to_the_epoch_are_not_taken_for_missing(folder, resolve):
    os.utime(folder / "model.safetensors", (0, 0))
    assert resolve(folder).weights.missing_bytes == 0


def test_a_file_that_changes_or_vanishes_is_named(folder, resolve):
    path = folder / shard(folder)[1]
    snapshot = resolve(folder)
    snapshot.check_unchanged()
    os.utime(path, (1, 1))
    with pytest.raises(LaunchError, match=f"{path.name} has changed"):
        snapshot.check_unchanged()
    path.unlink()
    with pytest.raises(LaunchError, match=f"{path.name} has vanished"):
        snapshot.check_unchanged()


def report(resolve, folder):
    text = dry_run_report(resolve(folder, device="cuda"))
    return " ".join(text.split())


def test_the_report_says_what_is_taken_and_skipped(folder, resolve, tiny):
    to_fp8(folder, "fp8", "block")
    add_mtp_layers(folder)
    (folder / "training_args.bin").touch()
    text = report(resolve, folder)
    assert "files taken model.safetensors" in text
    assert "training_args.bin: a training leftover" in text
    assert "3: multi-token prediction" in text
    assert "fp8, 128x128 block scales" in text
    matrices = sum(p.numel() for name, p in tiny.named_parameters() if "proj.weight" in name)
    assert f"weights {(tiny.num_parameters() * 4 - matrices * 3) / 1000:.0f} kB as stored" in text
    assert "512 B a token" in text


def test_the_report_admits_that_a_pickle_is_not_checked(folder, resolve):
    to_pickle(folder)
    assert "tensors not checked" in report(resolve, folder)
