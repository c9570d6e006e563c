"""Saved prefixes through the CUDA path, on the simulator and on a GPU."""

import pytest

from tests import simulator
from tests.support.cuda_targets import NEEDS_GPU
from tests.support.models import save_model, tiny_hybrid
from tests.support.prefixes import SYSTEM_TOKENS, ask
from tests.support.process import ServerProcess


@pytest.mark.parametrize(
    ("device", "tp_size"),
    [
        pytest.param("simulator", 1, marks=pytest.mark.slow),
        pytest.param("simulator", 2, marks=pytest.mark.exhaustive),
        pytest.param("gpu", 1, marks=NEEDS_GPU),
    ],
)
def test_a_resume_restores_pages_and_a_state(store, tmp_path, device, tp_size):
    folder = save_model(tiny_hybrid(), tmp_path / "model")
    flags, env = ["--device", "cuda", "--max-total-tokens", 4096], {}
    if device == "simulator":
        flags, env = simulator.FLAGS, simulator.environment()
    flags = [*flags, "--tp", tp_size, "--prefix-cache-dir", store, "--enable-admin-routes"]
    with ServerProcess(folder, *flags, env=env) as server:
        _, expected = ask(server.wait_ready(), 0)
        for route in ("/release_memory_occupation", "/resume_memory_occupation"):
            server.http.post(route).raise_for_status()
        cached, answer = ask(server.wait_settled(), 0)
        assert cached == SYSTEM_TOKENS
        assert sum(answer, ()) == pytest.approx(sum(expected, ()), abs=1e-3)
