import pytest

from tests.support.adapter_requests import assert_serves, load_adapter
from tests.support.adapters import tune_all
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
