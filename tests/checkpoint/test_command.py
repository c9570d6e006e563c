"""Checkpoints through the real command."""

import os

from tests.checkpoint.fake_hub import NAME
from tests.support.editing import flip_last_byte, to_pickle, write_sums
from tests.support.models import reference_logprobs
from tests.support.process import ServerProcess, free_port, run_command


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


def test_one_flipped_byte_refuses_the_start(folder):
    write_sums(folder, "model.safetensors")
    flip_last_byte(folder / "model.safetensors")
    result = run_command(folder, "--verify-checksums", "--port", free_port())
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
