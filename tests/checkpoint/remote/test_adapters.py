import pytest
from safetensors.torch import load_file, save_file

from launcher import Settings
from launcher.checkpoint.adapters.folder import open_listed
from launcher.checkpoint.resolve import resolve
from launcher.tasks.progress import Progress
from launcher.wiring import checkpoint_options
from server.errors import LaunchError
from tests.support.adapter_requests import assert_serves, load_adapter
from tests.support.adapters import RECIPES, tune, tune_all
from tests.support.process import ServerProcess, wait_for
from tests.support.remote import staging_files
from tests.support.serving import ADMIN_FLAGS


@pytest.mark.slow
@pytest.mark.parametrize("is_cached", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_model_and_its_adapters_from_a_bucket(bucket, tiny, tiny_folder, tmp_path, is_cached):
    tuned = tune_all(tiny, tmp_path)
    urls = {name: bucket.upload(each.folder, name) for name, each in tuned.items()}
    flags = [*ADMIN_FLAGS, "--tp", 2, "--lora-paths", f"all={urls['all']}"]
    flags += ["--download-dir", tmp_path / "cache"] * is_cached
    with ServerProcess(bucket.upload(tiny_folder), *flags) as server:
        assert load_adapter(server.wait_ready(), "head", urls["head"]).is_success
        assert "There is nothing under" in load_adapter(server, "other", urls["head"] + "s").text
        assert_serves(server, {name: tuned[name].model for name in ("all", "head")})
        wait_for(lambda: not staging_files(server), 5)


@pytest.mark.parametrize("changed_row", [None, 100, -1])
def test_a_remote_copy_of_the_head_is_sampled_and_later_compared_whole(
    bucket, tiny, tiny_folder, tmp_path, monkeypatch, changed_row
):
    monkeypatch.setattr("launcher.checkpoint.adapters.copies._SAMPLE_ELEMENTS", 256)
    folder = tune(tiny, tmp_path / "adapter", **RECIPES["head"]).folder
    tensors = load_file(file := folder / "adapter_model.safetensors")
    if changed_row:
        tensors["base_model.model.lm_head.base_layer.weight"][changed_row] += 1
    save_file(tensors, file)
    settings = Settings(model_path=bucket.upload(tiny_folder), enable_lora=True)
    paths = [("mine", bucket.upload(folder, "adapter"))]
    (opened,), capacity = open_listed(resolve(checkpoint_options(settings)), paths)
    assert capacity.saved == ("lm_head",) * (changed_row == -1)
    if changed_row == 100:
        with pytest.raises(LaunchError, match="--lora-modules-to-save lm_head"):
            opened.fetch(Progress())
    else:
        assert tuple(opened.fetch(Progress()).saved) == capacity.saved
    opened.release()
