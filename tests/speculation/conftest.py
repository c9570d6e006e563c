import pytest

from tests.support import engine
from tests.support.models import save_model, tiny_hybrid
from tests.support.speculation import ReferenceMtp


@pytest.fixture(scope="session")
def hybrid():
    return tiny_hybrid()


@pytest.fixture(scope="session")
def hybrid_folder(hybrid, tmp_path_factory):
    """With an MTP layer."""
    folder = save_model(hybrid, tmp_path_factory.mktemp("hybrid"))
    ReferenceMtp(hybrid).save(folder)
    return folder


@pytest.fixture(params=["tiny_folder", "hybrid_folder"])
def plan(request):
    return engine.plan_for(request.getfixturevalue(request.param))
