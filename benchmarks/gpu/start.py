"""The step that times Qwen3-8B's start, beside the bare read and `cuda_floor`."""

import tempfile

from benchmarks import bare_read
from benchmarks.checkpoints import model_folder
from benchmarks.gpu.serving import check_libraries, record_start, start_server
from benchmarks.harness import first_line
from benchmarks.page_cache import evict

# Each contender, and whether its weights are evicted. The cached ones run while a new checkpoint
# is still being written back to the disk.
CASES = [
    ("overlap", False),
    ("stream", False),
    ("cold kernels", False),
    ("cuda_floor", False),
    ("read", True),
    ("overlap", True),
    ("stream", True),
    ("cuda_floor", True),
]


def large_model(run):
    return model_folder("tiny" if run.rehearse else "qwen3-8b")


def time_starts(run):
    folder = large_model(run)
    files, read_seconds = list(folder.glob("*.safetensors")), None
    bare_read.read_files(files)
    with start_server(run, folder) as server:
        record_start(run, "filling the caches", server)
    for contender, is_evicted in CASES:
        name = f"{contender}, weights {'evicted' if is_evicted else 'cached'}"
        if not run.selects(name):
            continue
        with run.attempt(name):
            if is_evicted and not evict(files):
                name = f"{contender}, weights stayed cached"
            seconds = _time(run, name, contender, folder, files)
            if contender == "read":
                read_seconds = seconds
            elif read_seconds:
                ratio = seconds / read_seconds
                run.record(f"{name}, over the read", f"{ratio:.2f}", ratio=ratio)


def _time(run, name, contender, folder, files):
    if contender == "read":
        seconds = float(first_line([bare_read.__file__, *files])[0])
    elif contender == "cuda_floor":
        simulated = ["tests.simulator"] * run.rehearse
        _, seconds = first_line(["-m", *simulated, "benchmarks.cuda_floor", *files])
    else:
        return _time_server(run, name, contender, folder)
    run.record(name, f"{seconds:.2f} s", seconds=seconds)
    return seconds


def _time_server(run, name, contender, folder):
    with tempfile.TemporaryDirectory() as empty:
        flags, env = ["--startup-weight-load-mode", contender], None
        if contender == "cold kernels":
            flags, env = ["--cache-dir", empty], {"TRITON_CACHE_DIR": empty}
        with start_server(run, folder, *flags, env=env) as server:
            seconds = record_start(run, name, server)
            check_libraries(run, server)
    return seconds
