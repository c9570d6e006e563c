"""The chart still takes a release's values. Its schema refuses any key that it has dropped."""

from pathlib import Path

import pytest
import yaml

from tests.support.helm import NEEDS_HELM, rendered

pytestmark = NEEDS_HELM
VALUES = {
    f"{record.parent.name}-{name}": values
    for record in sorted(Path(__file__).parent.glob("*/chart-values.yaml"))
    for name, values in yaml.safe_load(record.read_text()).items()
}


@pytest.mark.parametrize("name", VALUES)
def test_released_values_render_the_same_workload(name):
    resources = rendered(VALUES[name])
    if VALUES[name].get("nodes", 1) == 1:
        assert resources["Deployment"]["metadata"]["name"] == "qwen-launch-server"
    else:
        assert resources["LeaderWorkerSet"]["metadata"]["name"] == "qwen-launch-server-group"
    selector = resources["Service"]["spec"]["selector"]
    assert selector["app.kubernetes.io/name"] == "qwen-launch-server"
