"""An npcache folder of format 1 opens unchanged. This test writes it, not the product."""

import hashlib
import json

import numpy as np
import torch

from tests.support.editing import to_pickle
from tests.support.models import copy_checkpoint, reference_logprobs, tiny_model
from tests.support.process import ServerProcess


def write_format_1(cache, source, tensors):
    folder = cache / "npcache" / hashlib.sha256(bytes(source.parent)).hexdigest()[:16]
    folder.mkdir(parents=True)
    arrays = []
    for number, (name, tensor) in enumerate(tensors.items()):
        path = folder / f"{number:05}.npy"
        np.save(path, tensor.view(torch.uint16).numpy())
        content = path.read_bytes()
        stored = {"name": name, "dtype": "bfloat16", "shape": tensor.shape, "stride": None}
        arrays.append(
            {
                "file": {"path": path.name, "size": len(content), "mtime_ns": 0},
                "sha256": hashlib.sha256(content).hexdigest(),
                "tensors": [stored | {"offset": len(content) - tensor.nbytes}],
            }
        )
    status = source.stat()
    sources = [{"path": str(source), "size": status.st_size, "mtime_ns": status.st_mtime_ns}]
    manifest = {"format_version": 1, "sources": sources, "arrays": arrays}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_format_1_is_served_and_left_as_it_was(tiny_folder, tmp_path):
    source = to_pickle(copy_checkpoint(tiny_folder, tmp_path / "model"))
    # The cache has different weights from the pickle, so the answer shows which one was read.
    cached = tiny_model(seed=5)
    tensors = {name: tensor.bfloat16() for name, tensor in cached.state_dict().items()}
    cached.load_state_dict(tensors)
    folder = write_format_1(tmp_path / "cache", source, tensors)
    before = {path: path.read_bytes() for path in folder.iterdir()}

    flags = ("--load-format", "npcache", "--cache-dir", tmp_path / "cache")
    with ServerProcess(source.parent, *flags) as server:
        tokens = server.wait_ready().generate([1, 2, 3], ignore_eos=True)["output_ids"]
    assert tokens == reference_logprobs(cached, [1, 2, 3, *tokens]).argmax(1)[2:-1].tolist()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
