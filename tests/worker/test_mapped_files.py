"""Serving from a file's own pages, and leaving them with no change of address or bit."""

import fcntl
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch
from msgspec.structs import replace

from launcher.worker.weights import mapped_files
from server.errors import LaunchError
from tests.support import engine
from tests.support.editing import Q, shard, to_pickle
from tests.support.models import copy_checkpoint, reference_logprobs
from tests.support.process import wait_for

pytestmark = pytest.mark.usefixtures("inference_mode")
TOKENS = list(range(9))


@pytest.fixture
def path(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_files, "_COPY_BYTES", 3 << 12)  # so that matrices are cut
    return copy_checkpoint(tiny_folder, tmp_path / "model") / "model.safetensors"


@pytest.fixture
def leasable(path):
    with path.open("rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            pytest.skip(f"this file system grants no lease: {error}")
    return path


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def truncate_elsewhere(path):
    script = "import os, sys; os.truncate(sys.argv[1], 0)"
    return subprocess.Popen([sys.executable, "-S", "-c", script, path])


def test_detaching_keeps_every_address_and_bit_and_lets_the_file_go(path):
    loaded = engine.load(engine.plan_for(path.parent), mapped=True)
    expected = engine.forward(loaded, TOKENS)
    assert is_mapped(path)
    copied = 0
    for count in loaded.detach():
        copied += count
        assert torch.equal(engine.forward(loaded, TOKENS), expected)
    assert copied == loaded.mapped.nbytes >= path.stat().st_size - 4096
    assert not is_mapped(path)
    os.truncate(path, 0)
    engine.verify(loaded)
    assert torch.equal(engine.forward(loaded, TOKENS), expected)


def test_detaching_looks_at_each_shard_a_fixed_number_of_times(path, monkeypatch):
    shard(path.parent, 20)
    loaded = engine.load(engine.plan_for(path.parent), mapped=True)
    monkeypatch.setattr(mapped_files, "_COPY_BYTES", 1 << 30)
    monkeypatch.setattr(os, "fstat", fstat := Mock(wraps=os.fstat))
    assert list(loaded.detach()) == [loaded.mapped.nbytes]
    assert fstat.call_count <= 3 * 20


def test_files_that_are_not_mapped_take_no_address_space(tiny_folder):
    """A GPU's ranks map none, and `ulimit -v` or strict overcommit would count it."""
    huge = replace(engine.plan_for(tiny_folder).files[0], size=1 << 40)
    before = psutil.Process().memory_info().vms
    mapped = mapped_files.MappedFiles((huge,), (), engine.cpu().ops)
    assert psutil.Process().memory_info().vms - before < huge.size
    assert mapped.nbytes == 0


def test_steps_run_while_another_thread_swaps_their_pages(path):
    plan = engine.plan_for(path.parent)
    expected = engine.forward(engine.load(plan), TOKENS)
    for _ in range(20):
        loaded = engine.load(plan, mapped=True)
        thread = threading.Thread(target=list, args=(loaded.detach(),))
        thread.start()
        while thread.is_alive():
            assert torch.equal(engine.forward(loaded, TOKENS), expected)
        assert loaded.deferred is None


@pytest.mark.parametrize("mapping", ["always", "if_leased"])
def test_a_writer_waits_until_the_weights_have_been_copied(leasable, mapping):
    loaded = engine.load(engine.plan_for(leasable.parent), mapped=mapping)
    expected = engine.forward(loaded, TOKENS)
    assert loaded.deferred == "detach"
    with truncate_elsewhere(leasable) as writer:
        wait_for(loaded.mapped.writer_is_waiting)
        os.utime(leasable, (1, 1))  # a new time alone changes no weight
        loaded.mapped.check_unchanged()
        assert torch.equal(engine.forward(loaded, TOKENS), expected)
        assert writer.poll() is None
        list(loaded.detach())
        assert writer.wait(20) == 0
    assert leasable.stat().st_size == 0
    loaded.mapped.check_unchanged()
    assert torch.equal(engine.forward(loaded, TOKENS), expected)


def test_overlap_leaves_the_file_before_ready_if_a_writer_is_already_waiting(leasable, tiny):
    plan = engine.plan_for(leasable.parent)
    loaded = engine.allocate(plan, mapped="if_leased")
    loaded.capture()
    loaded.commit(plan, engine.ignore_progress)
    with truncate_elsewhere(leasable) as writer:
        wait_for(loaded.mapped.writer_is_waiting)
        engine.verify(loaded)
        assert writer.wait(20) == 0
    expected = reference_logprobs(tiny, TOKENS)
    torch.testing.assert_close(engine.forward(loaded, TOKENS), expected, atol=1e-4, rtol=0)


def test_with_no_lease_overlap_copies_and_stream_notices_a_write(path):
    plan = engine.plan_for(path.parent)
    with path.open("r+b", buffering=0) as writer:  # while this is open, no lease is granted
        overlap = engine.load(plan, mapped="if_leased")
        assert (overlap.deferred, is_mapped(path)) == (None, False)
        stream, expected = engine.load(plan, mapped="always"), engine.forward(overlap, TOKENS)
        writer.seek(-4096, os.SEEK_END)
        writer.write(bytes(4100))
    with pytest.raises(LaunchError, match="changed while its weights were in use"):
        stream.mapped.check_unchanged()
    with pytest.raises(LaunchError, match="changed while its weights were in use"):
        list(stream.detach())
    overlap.mapped.check_unchanged()
    assert torch.equal(engine.forward(overlap, TOKENS), expected)


def test_two_weights_in_one_place_can_be_updated_to_differ(path, tiny, tiny_folder):
    twin = Q.replace("layers.0", "layers.1")
    to_pickle(path.parent, wrap=lambda tensors: tensors | {twin: tensors[Q]})
    loaded = engine.load(engine.plan_for(path.parent), mapped=True)
    loaded.commit(engine.plan_for(tiny_folder), engine.ignore_progress, plain_reads=True)
    engine.verify(loaded)
    expected = reference_logprobs(tiny, TOKENS)
    torch.testing.assert_close(engine.forward(loaded, TOKENS), expected, atol=1e-4, rtol=0)
