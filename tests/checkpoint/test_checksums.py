import codecs

import pytest

from launcher.tasks.progress import Progress
from server.errors import LaunchError
from tests.support.editing import flip_last_byte, shard, write_sums


@pytest.mark.parametrize("style", ["--text", "--binary", "--tag"])
def test_one_flipped_byte_is_refused(folder, resolve, style):
    shards = shard(folder)
    write_sums(folder, style, shards[0], f"./{shards[1]}")
    resolve(folder).weights.verify_checksums(progress := Progress())
    assert progress.done == progress.total == sum((folder / s).stat().st_size for s in shards)
    flip_last_byte(folder / shards[1])
    with pytest.raises(LaunchError, match=f"{shards[1]} is corrupt"):
        resolve(folder).weights.verify_checksums(Progress())


def test_a_record_saved_on_windows(folder, resolve):
    write_sums(folder, "model.safetensors")
    line = (folder / "SHA256SUMS").read_bytes().strip()
    (folder / "SHA256SUMS").write_bytes(codecs.BOM_UTF8 + line[:64].upper() + line[64:] + b"\r\n")
    resolve(folder).weights.verify_checksums(progress := Progress())
    assert progress.done


def test_a_file_with_no_record_is_refused(folder, resolve):
    shards = shard(folder)
    with pytest.raises(LaunchError, match=f"no record of .*{shards[0]}"):
        resolve(folder).weights.verify_checksums(Progress())
    write_sums(folder, shards[0])
    with pytest.raises(LaunchError, match=f"no record of .*{shards[1]}"):
        resolve(folder).weights.verify_checksums(Progress())
