"""The steps that time single kernels: beside torch's operators, and with other tile sizes."""

import importlib
import multiprocessing
import os
import pkgutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress

import torch

from benchmarks.gpu import cases
from benchmarks.gpu.timing import Captured, build_copies, copy_bandwidth, seconds_per_call
from server.platforms.cuda import internals, launch
from server.platforms.cuda.kernel_cache import KernelCache

_MAX_ERROR = 0.02  # how far a candidate's result may be from the current entry's, by their norms
_variants = []  # a variant cannot be pickled, so the compiling processes inherit this list


def time_kernels(run):
    """Time each kernel beside torch's nearest operator."""
    benchmarks = _load_benchmarks(run)
    with run.gpu(), torch.inference_mode():
        for benchmark in benchmarks:
            _collect_variants(benchmark, _shapes(run, benchmark, benchmark))
        _compile_variants(run)
        bandwidth = copy_bandwidth(1 << (12 if run.rehearse else 30))
        run.record("copy", f"{bandwidth / 1e9:.0f} GB/s", bytes_per_second=bandwidth)
        for benchmark in benchmarks:
            for shape in _shapes(run, benchmark, benchmark):
                with run.attempt(name := f"{benchmark.name}, {_describe(shape)}"):
                    _compare(run, name, _copies(run, benchmark, shape), bandwidth)
                torch.cuda.empty_cache()  # a graph's private memory is not reused until then


def sweep_tiles(run):
    """Time each kernel with other tile sizes, and name the best."""
    sweeps = [(b, sweep) for b in _load_benchmarks(run) for sweep in b.sweeps]
    with run.gpu(), torch.inference_mode():
        for benchmark, sweep in sweeps:
            for candidate in _candidates(run, sweep):
                with _using(sweep, candidate):
                    _collect_variants(benchmark, _shapes(run, benchmark, sweep))
        _compile_variants(run)
        for benchmark, sweep in sweeps:
            with run.attempt(name := f"{benchmark.name} [{sweep.key}]"):
                _sweep(run, name, benchmark, sweep)


def _load_benchmarks(run):
    benchmarks = []
    for module in pkgutil.iter_modules(cases.__path__, f"{cases.__name__}."):
        with run.attempt(module.name):
            benchmarks += importlib.import_module(module.name).BENCHMARKS
    return [benchmark for benchmark in benchmarks if run.selects(benchmark.name)]


def _candidates(run, sweep):
    return sweep.candidates()[: 2 if run.rehearse else None]


def _shapes(run, benchmark, owner):
    return [benchmark.small] if run.rehearse else owner.shapes


def _copies(run, benchmark, shape):
    return build_copies(benchmark.build, shape, **{"max_copies": 1} if run.rehearse else {})


def _describe(shape):
    return " ".join(f"{name}={value}" for name, value in shape.items())


def _our_call(workload):
    return next(iter(workload.calls.values()))


@contextmanager
def _using(sweep, candidate):
    current, sweep.table[sweep.key] = sweep.table[sweep.key], candidate
    try:
        yield
    finally:
        sweep.table[sweep.key] = current


def _collect_variants(benchmark, shapes):
    for shape in shapes:
        with suppress(Exception):  # The workload fails again when it is timed, and is reported.
            call = _our_call(benchmark.build(**shape))
            with launch.collect_variants() as variants:
                call()
            _variants.extend(variant for variant in variants if variant not in _variants)


def _compile_variants(run):
    """Fill the kernel cache. This uses processes, since Triton's front end holds the GIL."""
    began, (major, minor) = time.perf_counter(), torch.cuda.get_device_capability()
    indices = range(len(_variants))[: 1 if run.rehearse else None]
    internals.hash_triton()
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), context) as pool:
        futures = [pool.submit(_compile_variant, index, 10 * major + minor) for index in indices]
    done, seconds = sum(not f.exception() for f in futures), time.perf_counter() - began
    text = f"{done} of {len(indices)} variants in {seconds:.1f} s"
    run.record("compile", text, compiled=done, variants=len(indices), seconds=seconds)
    if futures and not done:  # One candidate may fail to compile, but not all of them.
        run.fail("compile", repr(futures[0].exception()))


def _compile_variant(index, arch):
    variant, cache = _variants[index], KernelCache(os.environ[launch.CACHE_VARIABLE], arch)
    if not cache.get(variant.cache_key):
        cache.put(variant.cache_key, launch.compile_missing([variant], arch)[variant])


def _compare(run, name, copies, bandwidth):
    graphs = {}
    for contender in copies[0].calls:
        with run.attempt(f"{name}, {contender}"):
            graphs[contender] = Captured([copy.calls[contender] for copy in copies])
    seconds = dict(zip(graphs, seconds_per_call(list(graphs.values())), strict=True))
    calls, nbytes, flops = copies[0]
    parts = [f"{contender} {value * 1e6:.1f} us" for contender, value in seconds.items()]
    if ours := seconds.get(next(iter(calls))):
        parts.append(f"{nbytes / ours / bandwidth:.0%} of a copy's bandwidth")
        parts += [f"{flops / ours / 1e12:.0f} TFLOP/s"] * bool(flops)
    run.record(name, ", ".join(parts), seconds=seconds, nbytes=nbytes, flops=flops)


def _sweep(run, name, benchmark, sweep):
    shapes = _shapes(run, benchmark, sweep)
    run.record(name, "; ".join(map(_describe, shapes)), shapes=shapes)
    baselines = [_capture_ours(run, benchmark, shape, "baselines") for shape in shapes]
    scores = {}
    for candidate in _candidates(run, sweep):
        label = f"{name} {_describe(candidate._asdict())}"
        with _using(sweep, candidate):
            seconds = _time_candidate(run, label, benchmark, shapes, baselines)
        torch.cuda.empty_cache()
        if seconds:
            scores[candidate] = score = statistics.geometric_mean(new / old for new, old in seconds)
            text = f"{score:.2f} of the current time; us: "
            text += " ".join(f"{new * 1e6:.1f}" for new, _ in seconds)
            run.record(label, text, tiles=candidate._asdict(), seconds=seconds, ratio=score)
    best = min(scores, key=scores.get)
    text = f"{best} takes {scores[best]:.2f} of the time of {sweep.table[sweep.key]}"
    run.record(f"{name} BEST", text, tiles=best._asdict(), ratio=scores[best])


def _time_candidate(run, label, benchmark, shapes, baselines):
    """Return the candidate's time and the baseline's for each shape, or None if it is unusable."""
    try:
        graphs = [_capture_ours(run, benchmark, shape, "candidate") for shape in shapes]
    except Exception as error:  # most often, the tiles do not fit the shared memory
        run.record(label, f"skipped: {error!r:.200}", skipped=repr(error))
        return None
    pairs = list(zip(graphs, baselines, strict=True))
    if not all(_agree(a.first_result, b.first_result) for a, b in pairs):
        run.fail(label, "the result differs from the current entry's")
        return None
    return [seconds_per_call(pair) for pair in pairs]


def _capture_ours(run, benchmark, shape, group):
    return Captured([_our_call(copy) for copy in _copies(run, benchmark, shape)], group)


def _agree(result, expected):
    if expected is None or not expected.is_floating_point():
        return True
    result, expected = result.float(), expected.float()
    return bool((result - expected).norm() <= _MAX_ERROR * expected.norm())
