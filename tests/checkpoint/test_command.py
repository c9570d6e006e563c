"""Checkpoints through the real command."""

import os

import pytest

from tests.support.editing import flip_last_byte, to_pickle, write_sums
from tests.support.fake_hub import NAME
from tests.support.gate import Gate
from tests.support.models import reference_logprobs
from tests.support.ports import reserve_port
from tests.support.process import ServerProcess, run_command


def test_a_pickle_on_the_hub_is_downloaded_checked_converted_and_served(
    hub, folder, tiny, tmp_path
):
    to_pickle(folder)
    hub.publish(folder)
    flags = ["--load-format", "npcache", "--verify-checksums", "--cache-dir", tmp_path / "cache"]
    with ServerProcess(NAME, "--device", "cpu", *flags) as server:
        reply = server.wait_ready().generate([1, 2, 3], max_new_tokens=1)
    assert reply["output_ids"] == [reference_logprobs(tiny, [1, 2, 3])[-1].argmax()]
    assert len(list((tmp_path / "cache").rglob("*.npy"))) == len(tiny.state_dict())


@pytest.mark.parametrize(
    ("load_format", "disabled"),
    [("pt", False), ("pt", True), ("npcache", True), ("auto", True), ("fastsafetensors", True)],
)
def test_disable_mmap_maps_no_weight_file(folder, tiny, tmp_path, load_format, disabled):
    if load_format in ("pt", "npcache"):
        to_pickle(folder)
    gate = Gate(tmp_path)
    mapped = gate.record_mappings()
    flags = ["--load-format", load_format, "--cache-dir", tmp_path / "cache"]
    flags += ["--weight-loader-disable-mmap"] * disabled
    with ServerProcess(folder, *flags, env=gate.env) as server:
        reply = server.wait_ready().generate([1, 2, 3], max_new_tokens=1)
        paths = [mapped.read_text(), *(each.path for each in server.ranks()[0].memory_maps())]
    assert reply["output_ids"] == [reference_logprobs(tiny, [1, 2, 3])[-1].argmax()]
    assert any(str(tmp_path) in path for path in paths) != disabled


def test_one_flipped_byte_refuses_the_start(folder):
    write_sums(folder, "model.safetensors")
    flip_last_byte(folder / "model.safetensors")
    result = run_command(folder, "--verify-checksums", "--port", reserve_port())
    assert result.returncode == 1
    assert "model.safetensors is corrupt" in result.stderr


def test_a_dry_run_prints_the_plan_or_one_refusal(folder):
    result = run_command(folder, "--dry-run")
    assert (result.returncode, "files taken" in result.stdout) == (0, True)
    os.truncate(folder / "model.safetensors", 9999)
    result = run_command(folder, "--dry-run")
    assert result.returncode == 1
    assert "is truncated" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json"])
def test_a_dry_run_refuses_what_the_tokenizer_phase_would(folder, name):
    (folder / name).write_text("{")
    result = run_command(folder, "--dry-run")
    assert (result.returncode, name in result.stderr) == (1, True)


def test_a_refresh_that_cannot_be_served_leaves_the_old_commit_in_use(hub, folder, resolve):
    def refresh(*flags):
        return run_command(NAME, "--download-only", *flags)

    old = hub.publish(folder)
    assert refresh().returncode == 0
    flip_last_byte(folder / "model.safetensors")
    (folder / "chat_template.jinja").write_text("{% if %}")
    hub.publish(folder)
    assert "chat template" in refresh().stderr
    (folder / "chat_template.jinja").unlink()
    new = hub.publish(folder)
    assert refresh("--load-format", "dummy").returncode == 0
    hub.garbles = True
    assert "is corrupt" in refresh("--verify-checksums").stderr
    assert resolve(NAME).commit == old
    hub.garbles = False
    assert refresh("--verify-checksums").returncode == 0
    assert resolve(NAME).commit == new


def test_a_refresh_mends_a_truncated_file(hub, folder, resolve):
    hub.publish(folder)
    run_command(NAME, "--download-only")
    os.truncate(resolve(NAME).weights.files[0].path, 9999)
    assert run_command(NAME, "--download-only", "--verify-checksums").returncode == 0
