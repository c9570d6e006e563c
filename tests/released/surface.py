"""Lists what a program can see of a checkout, as lines by which two releases can be compared.

To record a release, clone it, build its kernels, and run this from the current checkout:

    python -m tests.released.surface CLONE > tests/released/COMMIT/surface.txt
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import chain
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.released import traffic
from tests.released.json_keys import keys
from tests.support.adapters import RECIPES, tune
from tests.support.models import save_model, tiny_model
from tests.support.pooling import save_classifier, save_embedder
from tests.support.process import COMMAND, ServerProcess
from tests.support.speller import save_speller

ROOT = Path(__file__).parents[2]
FLAGS = ("--admin-api-key", "admin", "--device", "cpu")


def replies(server, labelled_requests):
    for label, body in labelled_requests:
        method, path, *_ = label.split()
        headers = {"Authorization": "Bearer admin"}
        response = server.http.request(method, path, json=body, headers=headers)
        yield f"{label} {response.status_code}"
        documents = [response.text]
        if label.endswith("stream"):
            documents = re.findall(r"^data: ({.*)", response.text, re.MULTILINE)
            events = re.findall(r"^event: (.*)", response.text, re.MULTILINE)
            yield from (f"{label} event {name}" for name in events)
        for document in documents:
            yield from (f"{label} {key}" for key in keys(json.loads(document)))


def metrics(server, label):
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            yield f"{label} {family.type} {sample.name} {{{','.join(sorted(sample.labels))}}}"


def one_model(in_checkout, folder):
    flags = (folder, *FLAGS, "--served-model-name", "tiny")
    with ServerProcess(*flags, command=[*in_checkout, *COMMAND]) as server:
        yield from replies(server.wait_settled(), traffic.one_model_requests(folder))
        for path in ("/docs", "/openapi.json"):
            yield f"GET {path} {server.http.get(path).status_code}"
        yield from metrics(server, "metric")


def several_models(in_checkout, folder, adapter, scratch):
    (scratch / "speller").mkdir()
    save_speller(scratch / "speller")
    save_embedder(scratch / "embedder")
    save_classifier(scratch / "reranker")
    others = (f"{name}={scratch / name}" for name in ("speller", "embedder", "reranker"))
    flags = ("--models", f"tiny={folder}", *others, "--enable-lora", "--reasoning-parser", "qwen3")
    flags += (*FLAGS, "--max-total-tokens", 4096)
    labelled_requests = chain(
        traffic.conversation_requests(),
        traffic.pooling_requests(),
        traffic.several_models_requests(folder, adapter),
    )
    with ServerProcess(*flags, command=[*in_checkout, *COMMAND]) as server:
        yield from replies(server.wait_ready(), labelled_requests)
        yield from metrics(server, "several-models-metric")


def observe(checkout, scratch):
    """Run the code in `checkout` on models that are saved in `scratch`, and return the lines."""
    in_checkout = ["env", f"--chdir={checkout}", f"PYTHONPATH={checkout}"]
    model = tiny_model()
    folder = save_model(model, scratch / "tiny")
    adapter = tune(model, scratch / "adapter", **RECIPES["all"]).folder
    script = [sys.executable, Path(__file__).with_name("python_api.py"), folder, adapter]
    return {
        *one_model(in_checkout, folder),
        *several_models(in_checkout, folder, adapter, scratch),
        *subprocess.check_output([*in_checkout, *script], text=True).splitlines(),
    }


def essential(lines):
    """Sort the lines, and drop the bare path of each value whose type is also among them."""
    return sorted(lines - {line.partition(": ")[0] for line in lines if ": " in line})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*essential(observe(Path(sys.argv[1]).resolve(), Path(scratch))), sep="\n")
