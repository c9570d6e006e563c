"""From a pod's creation to the first token through its Service: `make bench-cluster`.

A Deployment of the chart is scaled from zero, in turns with the same command as a bare process.
The image is on the node, and the weights are on a local volume, evicted from the page cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.checkpoints import model_folder
from benchmarks.harness import LAUNCH_SERVER, Process, latin_square, machine, print_table
from benchmarks.page_cache import evict
from tests.support.cluster import Release, client, hold
from tests.support.manifests import CONFIGS
from tests.support.process import wait_for

QUIET = 3  # seconds, for what Kubernetes still does after a pod has gone
ONE_TOKEN = {"input_ids": [1], "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
MOMENTS = ["Process created", "Server ready", "Pod ready", "First token"]


def now():
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # the clock of /proc


@contextmanager
def watching_pods(release):
    """Yields when we heard that a pod was created, and that it was ready."""
    url = f"/api/v1/namespaces/{release.namespace}/pods?watch=1&resourceVersion=0"
    seen = {}

    def note(events):
        for event in events:
            seen.setdefault("created", now())
            conditions = json.loads(event)["object"]["status"].get("conditions", [])
            if any((each["type"], each["status"]) == ("Ready", "True") for each in conditions):
                seen.setdefault("ready", now())

    with (
        subprocess.Popen(["kubectl", "get", "--raw", url], stdout=subprocess.PIPE) as watch,
        ThreadPoolExecutor(1) as pool,
    ):
        noting = pool.submit(note, watch.stdout)
        try:
            yield seen
            wait_for(lambda: "ready" in seen or noting.done())
        finally:
            watch.terminate()
    noting.result()


def front_created():
    """The node's processes are in our PID namespace."""
    (front,) = [
        each for each in psutil.process_iter(["name"]) if each.info["name"] == "launch-server"
    ]
    ticks = Path(f"/proc/{front.pid}/stat").read_text().rpartition(")")[2].split()[19]
    return int(ticks) / os.sysconf("SC_CLK_TCK")


def in_pod(release, folder):
    address = release.address()
    with watching_pods(release) as seen, client(address) as http:
        time.sleep(QUIET)
        release.scale(1)
        hold(address)
        reply = http.post("/generate", json=ONE_TOKEN).raise_for_status().json()
        answered, began = now(), front_created()
        ready = began + http.get("/startup").json()["elapsed_s"]
    release.scale(0)
    wait_for(lambda: not release.pods())
    moments = began, ready, seen["ready"], answered
    return [moment - seen["created"] for moment in moments], reply["output_ids"]


def bare(release, folder):
    time.sleep(QUIET)
    with Process([*LAUNCH_SERVER, folder, "--config", CONFIGS / "laptop-cpu.yaml"]) as server:
        server.wait_port()
        reply = server.until_ok("/generate", ONE_TOKEN)
        answered = server.elapsed()
        return [0, server.until_ok("/startup")["elapsed_s"], None, answered], reply["output_ids"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    ways = {"Pod": in_pod, "Bare process": bare}
    runs, tokens = {name: [] for name in ways}, set()
    with Release() as release:
        folder, values = release.add_model(model_folder("smollm2"))
        release.deploy(values | {"replicas": 0})
        for start in ways.values():  # so that neither reads its libraries from the disk
            start(release, folder)
        for name in latin_square(ways, args.rounds):
            assert evict(list(folder.glob("*.safetensors"))), "the weights stay in the page cache"
            moments, output = ways[name](release, folder)
            runs[name].append(moments)
            tokens.add(tuple(output))
    assert len(tokens) == 1, tokens

    print(f"SmolLM2-135M. Median seconds of {args.rounds} rounds. {machine()}")
    rows, floor = [], statistics.median(run[-1] for run in runs["Bare process"])
    for name, each in runs.items():
        columns = list(zip(*each, strict=True))
        cells = ["" if None in column else f"{statistics.median(column):.2f}" for column in columns]
        last = columns[-1]
        spread, ratio = f"{min(last):.2f} to {max(last):.2f}", statistics.median(last) / floor
        rows.append([name, *cells, spread, f"{ratio:.2f}"])
    print_table(["", *MOMENTS, "Its range", "Against bare"], rows)


if __name__ == "__main__":
    main()
