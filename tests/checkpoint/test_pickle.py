import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from launcher.checkpoint.formats import npcache, pickle
from launcher.tasks.progress import Progress
from server.errors import LaunchError
from tests.support.editing import Q, described, flip_last_byte, to_pickle, write_sums


def read(path, tensor):
    content = bytearray(Path(path).read_bytes()[tensor.offset :])
    values = torch.frombuffer(content, dtype=torch.uint8)[: len(content) // 8 * 8]
    stride = tensor.stride or torch.empty(tensor.shape).stride()
    return values.view(getattr(torch, tensor.dtype)).as_strided(tensor.shape, stride)


@pytest.mark.parametrize("use_mmap", [True, False])
def test_offsets_and_strides_lead_to_the_values(tmp_path, use_mmap):
    fused = torch.randn(6, 8000)
    state = {
        "whole": fused,
        "rows": fused[2:5],
        "columns": fused[:, 3:],
        "transposed": fused.T,
        "scalar": torch.tensor(3),
        "parameter": torch.nn.Parameter(torch.randn(5).bfloat16()),
        "fp8": torch.randn(3, 3).to(torch.float8_e4m3fn),
    }
    torch.save(state, path := tmp_path / "a.pt")
    tensors = pickle.describe(str(path), use_mmap=use_mmap)
    assert [tensor.name for tensor in tensors] == list(state)
    for tensor in tensors:
        assert torch.equal(read(path, tensor).float(), state[tensor.name].float()), tensor.name


@pytest.mark.parametrize("key", ["state_dict", "model", "module"])
def test_the_state_dict_is_found_beside_the_optimizers(tmp_path, key):
    content = {key: {"w": torch.ones(1)}, "optimizer": {"m": torch.ones(1)}, "loss": torch.ones(1)}
    torch.save(content, path := tmp_path / "a.pt")
    assert [tensor.name for tensor in pickle.describe(str(path))] == ["w"]


def test_pickled_code_is_refused_and_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": torch.ones(1), "x": MakesAFolder()}, path := tmp_path / "a.bin")
    with pytest.raises(LaunchError, match=r"a\.bin holds pickled code \(posix\.mkdir\)"):
        pickle.describe(str(path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ([1], {}, "holds no state dict"),
        ({"a": {"w": torch.ones(1)}, "b": {"w": torch.ones(1)}}, {}, "any of a, b"),
        ({"w": torch.ones(1, device="meta")}, {}, "not a dense tensor with values"),
        ({"w": torch.ones(1)}, {"_use_new_zipfile_serialization": False}, "before 1.6"),
    ],
)
def test_files_with_no_usable_state_dict(tmp_path, content, options, cause):
    torch.save(content, path := tmp_path / "a.pt", **options)
    with pytest.raises(LaunchError, match=cause):
        pickle.describe(str(path))


def test_a_compressed_archive_is_not_read_as_noise(tmp_path):
    torch.save({"w": torch.ones(99)}, tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as source,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    with pytest.raises(LaunchError, match="compressed"):
        pickle.describe(str(tmp_path / "b.pt"))


class TestNpcache:
    @pytest.fixture
    def source(self, folder):
        return to_pickle(folder, wrap=lambda tensors: tensors | {Q: tensors[Q].T.contiguous().T})

    @pytest.fixture
    def converted(self, source, folder, resolve, monkeypatch):
        monkeypatch.setattr(npcache, "_READ_BYTES", 3000)  # several for each matrix
        return described(resolve(folder, load_format="npcache"))

    def test_numpy_reads_the_files(self, converted, tiny):
        for piece in (piece for p in converted.weights.plan.ranks[0] for piece in p.pieces):
            array = np.load(converted.weights.plan.files[piece.source.file].path)
            assert torch.equal(torch.from_numpy(array), tiny.state_dict()[piece.source.name])

    def test_the_next_start_needs_no_description(self, converted, folder, resolve):
        assert resolve(folder, load_format="npcache").weights.plan == converted.weights.plan

    @pytest.mark.parametrize("damage", ["source", "deleted", "truncated", "version"])
    def test_a_stale_or_damaged_cache_is_rebuilt(self, converted, source, folder, resolve, damage):
        array = Path(converted.weights.plan.files[0].path)
        manifest = array.with_name("manifest.json")
        other_version = json.loads(manifest.read_text()) | {"format_version": 0}
        {
            "source": lambda: os.utime(source, (1, 1)),
            "deleted": array.unlink,
            "truncated": lambda: os.truncate(array, 10),
            "version": lambda: manifest.write_text(json.dumps(other_version)),
        }[damage]()
        snapshot = resolve(folder, load_format="npcache")
        assert snapshot.weights.plan is None
        assert described(snapshot).weights.plan.ranks == converted.weights.plan.ranks

    def test_checksums_cover_the_converted_files(self, converted, source):
        write_sums(source.parent, source.name)
        converted.weights.verify_checksums(Progress())
        flip_last_byte(Path(converted.weights.plan.files[3].path))
        with pytest.raises(LaunchError, match=r"\.npy is corrupt"):
            converted.weights.verify_checksums(Progress())

    def test_an_unwritable_cache_only_warns(self, source, folder, resolve, tmp_path, caplog):
        (tmp_path / "cache").touch()
        plan = described(resolve(folder, load_format="npcache")).weights.plan
        assert (plan.format, plan.files[0].path) == ("pt", str(source))
        assert "cannot be written" in caplog.text
