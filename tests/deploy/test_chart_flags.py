"""The chart accepts values only if the server's own parser accepts the pods that they render."""

import itertools
import json
import shlex

import pytest

from charts.flag_table import flag_table
from charts.render import FLAG_TABLE, MANIFESTS
from launcher.settings.fields import each_model
from launcher.settings.parse import parse
from server.errors import UsageError
from tests.support.helm import NEEDS_HELM, all_rendered, example, helm_template, rendered
from tests.support.manifests import settings_of

pytestmark = NEEDS_HELM
WORKLOADS = ("Deployment", "LeaderWorkerSet", "Job")
ONE = {"model": {"preset": "", "path": "a/b"}}
NONE = {"model": {"preset": ""}}
TWO = [{"name": "z", "path": "a/z"}, {"name": "y", "path": "a/y"}]


def settings_of_each(values):
    return [settings_of(r) for r in all_rendered(values) if r["kind"] in WORKLOADS]


def test_the_table_of_flags_is_current():
    assert FLAG_TABLE.read_text() == flag_table(MANIFESTS.parent), "make manifests"


@pytest.mark.parametrize(
    "line",
    [
        "--max_model_len=4k --max-total-tokens 4K --dtype Float --no-enable-prefix-caching -O3",
        "--context-length -1 --swap-space 4 --enable-chunked-prefill --headless false -tp 1",
        """--hf-overrides '{"a": 1}' --served-model-name x y --mem-fraction .5 --no-headless""",
        "--dequantize --no-dequantize -q fp8 --idle-timeout 1e3 --enforce-eager=yes",
    ],
)
def test_flags_that_the_server_takes_are_accepted(line):
    (settings,) = settings_of_each(ONE | {"args": shlex.split(line)})
    assert settings.model_path == "a/b"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--contxt-length 8", "no flag --contxt-length"),
        ("--context-length", "needs a value"),
        ("--context-length 1", "at least 2"),
        ("--context-length many", "a whole number"),
        ("--max-loras 257 --enable-lora", "from 1 to 256"),
        ("--dtype int3", "one of auto"),
        ("--rope-scaling yarn", "a JSON object"),
        ("--enforce-eager true", "a switch takes no value"),
        ("--dp-size 2", "one server for each replica"),
        ("--no-async-scheduling", "always on"),
        ("--hf-token a-secret", "HF_TOKEN"),
        ("--dequantize -q awq", "cannot be used together"),
        ("--enable-admin-routes", "both --enable-admin-routes and --api-key"),
        ("--max-loras 4", "needs --enable-lora"),
        ("--load-format dummy --verify-checksums", "no files to verify"),
        ("--max-loaded-models 2", "needs --models"),
        ("--models x=a/x", "To serve several"),
        ("--context-length 4K --max-total-tokens 4k", "does not fit the KV pool"),
    ],
)
def test_flags_that_the_server_refuses_are_refused(line, message):
    with pytest.raises(UsageError):
        parse(["--model-path", "a/b", *line.split()], {"LAUNCH_SERVER_API_KEY": "a-key"})
    error = helm_template(json.dumps(ONE | {"args": line.split()})).stderr
    assert message in error
    assert "a-secret" not in error


def test_a_gpu_may_come_from_another_resource():
    values = {"gpus": 0, "resources": {"limits": {"nvidia.com/mig-3g.40gb": 1}}}
    (settings,) = settings_of_each(values | {"args": ["--device", "cuda"]})
    assert settings.device == "cuda"


def variable(name, value):
    return {"env": [{"name": f"LAUNCH_SERVER_{name}", "value": value}]}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"models": TWO}, "set model.preset and model.path"),
        (NONE | {"models": TWO * 2}, "Two models are named"),
        (NONE | {"models": TWO, "args": ["--served-model-name", "x"]}, "cannot be used together"),
        (NONE | {"models": TWO, "args": ["--config", "/a.yaml"]}, "leave --models and --config"),
        (NONE | {"models": [TWO[0] | {"tp-size": 2}]}, "not a setting of one model"),
        (NONE | {"models": [TWO[0] | {"dtype": "int3"}]}, "one of auto"),
        (NONE | {"args": ["--models", "a/x"]}, "NAME=PATH"),
        ({"model": {"preset": "", "revision": "v1"}, "models": TWO}, "its own revision"),
        ({"model": {"preset": "", "source": "bucket"}, "models": TWO}, "each model's path"),
        ({"model": {"source": "bucket", "path": "s3://a/b?key"}}, "no password or query"),
        ({"args": ["--dry-run"]}, "exit instead of serving"),
        ({"args": ["--ssl-certfile", "/a"]}, "set tls.secret"),
        ({"args": ["-tp", "2"]}, "a GPU for each rank"),
        ({"nodes": 9, "gpus": 8}, "from 1 to 64"),
        ({"image": {"tag": "cpu"}}, "the cuda image"),
        (example("cpu") | {"args": ["--context-length", "32K"]}, "a preset may have set"),
        (example("cpu") | {"args": ["--tp-size", "2"]}, "has no torch"),
        (example("kernels") | {"model": {"preset": "laptop-cpu"}}, "choose the CPU"),
        (example("kernels") | {"args": ["--attention-backend", "native"]}, "triton backend"),
        (variable("PORT", "8000"), "set service.port"),
        (variable("HOST", "127.0.0.1"), "cannot reach"),
        (variable("DTYPE", "int3"), "one of auto"),
        (variable("MODELS", "x=a/x"), "To serve several"),
    ],
)
def test_values_that_give_a_bad_command_line_are_refused(values, message):
    assert message in helm_template(json.dumps(values)).stderr


def test_the_pods_and_the_jobs_get_the_models_in_order_with_their_settings():
    own = {"revision": "0123", "context_length": 1_000_000, "rope-scaling": {"factor": 4}}
    values = {"model": {"preset": "", "source": "volume"}, "models": [TWO[0] | own, TWO[1]]}
    workloads = settings_of_each(values | {"cache": example("kernels")["cache"]})
    assert len(workloads) == 3
    for first, second in map(each_model, workloads):
        assert (first.served_model_name, second.model_path, second.revision) == ("z", "a/y", None)
        assert (first.revision, first.context_length) == ("0123", 1_000_000)
        assert first.rope_scaling == {"factor": 4}


def test_args_may_list_the_models():
    values = {"model": example("image-volume")["model"] | {"preset": ""}}
    values["args"] = ["--models", "z=/models/z", "y=/models/y", "--max-loaded-models", "1"]
    models = each_model(settings_of(rendered(values)["Deployment"]))
    assert [model.model_path for model in models] == ["/models/z", "/models/y"]


@pytest.mark.exhaustive
def test_every_combination_is_refused_or_parsed():
    folders = {"hub": "a/", "volume": "a/", "bucket": "s3://a/", "image": "/models/"}
    machines = [{"gpus": 0}, {"nodes": 2, "gpus": 2, "cache": example("kernels")["cache"]}]
    caches = [{}, {"nodeCache": {"path": "/a"}, "prefixCache": {"type": "node"}}]
    accepted = 0
    for source, preset, naming, machine, cache in itertools.product(
        folders, ["", "laptop-cpu"], ["", "path", "models", "args", "env"], machines, caches
    ):
        path = folders[source] + "z"
        model = {"source": source, "preset": preset, "path": path if naming == "path" else ""}
        model["image"] = {"reference": "a:1" if source == "image" else ""}
        names = {
            "models": {"models": [{"name": "z", "path": path}]},
            "args": {"args": ["--models", f"z={path}"]},
            "env": variable("MODELS", f"z={path}"),
        }
        values = {"model": model} | names.get(naming, {}) | machine | cache
        if helm_template(json.dumps(values)).returncode == 0:
            accepted += bool(settings_of_each(values))
    assert accepted > 64
