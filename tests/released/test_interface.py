"""A program that was written against a release keeps working.

Each folder here holds what one release did. Only add to the records and to `SETTINGS`. To take
something away, list it in `BREAKING_CHANGES` and tell users what to do in CHANGELOG.md.
"""

import json
import re
from pathlib import Path

import pytest

from launcher.settings.parse import parse
from tests.released.surface import ROOT, observe
from tests.support.process import run_command

# Each deliberate change, under the words that CHANGELOG.md must have for it.
BREAKING_CHANGES = {
    "model_name": "Every metric of a model has this label, even if the server has only one model.",
    "sparse": "This alias of the `native` attention backend is refused.",
    "priority": "A value that is not an integer is refused.",
    "cache_salt": "A value that is not a string is refused.",
    "extra_key": "A value that is not a string is refused.",
    "`model`": "A value that is not a string is refused.",
    "lora_path": "A value that is neither a string nor null is refused.",
    "token_ids_logprob": "A value that is not a list is refused.",
    "parallel_tool_calls": "This and the other boolean keys refuse 0 and 1.",
    "/flush_cache": "A body that is not a JSON object is refused.",
    "--draft-model-idx": "A dry run refuses this flag for a family that cannot serve MTP layers.",
    "qwen3-reranker": "This template is selected by name, and is not a file in configs/.",
}
PER_MODEL_METRIC = re.compile(
    r"metric \w+ launch_server_(?!build_info|ready|startup_seconds|http_responses_total)"
)

# Each setting's spellings, its keyword first, and values that it takes.
SETTINGS = {
    "model-path model": ["owner/name"],
    "revision": ["main"],
    "download-dir": ["/models"],
    "tokenizer-path tokenizer": ["owner/name"],
    "chat-template": ["tool_use"],
    "served-model-name": ["name"],
    "dtype": ["auto", "bfloat16", "float16", "half", "float32"],
    "context-length max-model-len": [2, 40960],
    "quantization": ["fp8", "compressed-tensors"],
    "startup-weight-load-mode": ["auto", "serial", "overlap", "stream"],
    "load-format": ["auto", "safetensors", "fastsafetensors", "pt", "npcache", "mistral", "dummy"],
    "weight-loader-prefetch-checkpoints": [True],
    "weight-loader-prefetch-num-threads": [1, 256],
    "weight-loader-disable-mmap": [True],
    "weight-loader-drop-cache-after-load": [True],
    "model-loader-extra-config": [{"enable_multithread_load": True, "num_threads": 256}],
    "draft-model-idx": [0],
    "verify-checksums": [True],
    "cache-dir": ["/cache"],
    "startup-timeout": [0.001, 3600],
    "startup-trace": ["trace.json"],
    "dry-run": [True],
    "download-only": [True],
    "warm-cache": [True],
    "device": ["auto", "cuda", "cpu"],
    "tp-size tp tensor-parallel-size": [1, 64],
    "base-gpu-id": [0, 7],
    "mem-fraction-static mem-fraction": [0.001, 1],
    "max-total-tokens": [16],
    "cpu-offload-gb": [0, 1.5],
    "cuda-graph-max-bs cuda-graph-max-bs-decode max-cudagraph-capture-size": [1],
    "disable-cuda-graph disable-decode-cuda-graph enforce-eager": [True],
    "attention-backend": ["auto", "triton", "native", "torch_native"],
    "host": ["::"],
    "port": [0, 65535],
    "api-key": ["key"],
    "admin-api-key": ["key"],
    "max-running-requests max-num-seqs max-num-seq": [1],
    "max-queued-requests": [0],
    "chunked-prefill-size max-num-batched-tokens": [-1, 1],
    "disable-radix-cache": [True],
    "incremental-streaming-output": [True],
    "random-seed seed": [0, 2**32 - 1],
    "watchdog-timeout": [0.001],
    "shutdown-timeout": [0],
    "log-level": ["debug", "info", "warning", "error", "critical"],
    "log-format": ["text", "json"],
    "enable-metrics": [True],
    "trust-remote-code": [True],
    "max-loaded-models": [1, 16],
    "idle-timeout": [0.001, 10**9],
    "object-cache-gb": [0, 1.5],
    "tool-call-parser": [
        *("hermes", "qwen", "qwen25", "qwen3_coder", "qwen3_xml"),
        *("llama3", "llama3_json", "mistral"),
    ],
    "reasoning-parser": ["qwen3", "qwen3-thinking", "deepseek-r1", "deepseek_r1"],
    "allow-special-tokens-in-messages": [True],
    "is-embedding": [True],
    "json-model-override-args hf-overrides": [{"max_position_embeddings": 64}],
    "rope-scaling": [{"rope_type": "yarn", "factor": 4.0}],
    "dequantize": [True],
    "enable-lora": [True],
    "max-loras-per-batch max-loras": [1, 256],
    "max-lora-rank": [1, 1024],
    "max-loaded-loras": [8],
    "speculative-algorithm speculative-algo": ["NGRAM", "NEXTN"],
    "speculative-draft-model-path speculative-draft-model": ["owner/name"],
    "speculative-num-draft-tokens num-speculative-tokens": [1, 64],
    "nnodes": [1],
    "node-rank": [0, 1],
    "dist-init-addr nccl-init-addr": ["leader:29500"],
    "gpu-memory-utilization": [0.001, 1],
    "schedule-low-priority-values-first": [True],
    "scheduling-policy": ["fcfs", "priority"],
    "shutdown-delay": [0, 5],
    "disable-access-log disable-uvicorn-access-log": [True],
}
# The other flags that a setting needs.
COMPANIONS = {
    "served-model-name": "--model-path owner/name",
    "max-loaded-models": "--models a=owner/a",
    "max-loras-per-batch": "--enable-lora",
    "max-lora-rank": "--enable-lora",
    "max-loaded-loras": "--enable-lora",
    "lora-target-modules": "--enable-lora",
    "speculative-num-draft-tokens": "--speculative-algorithm NGRAM",
    "node-rank": "--nnodes 2 --tp-size 2 --dist-init-addr leader:29500",
    "dist-init-addr": "--nnodes 2 --tp-size 2 --node-rank 1",
}
# Settings that take several values: the words on a command line, and the same in a config file.
LISTS = {
    "models": ("a=owner/a b=owner/b", {"a": "owner/a", "b": "owner/b"}),
    "served-model-name": ("a b", ["a", "b"]),
    "lora-paths lora-modules": ("a=owner/a b=owner/b", {"a": "owner/a", "b": "owner/b"}),
    "lora-target-modules": ("q_proj v_proj", ["q_proj", "v_proj"]),
    "allowed-origins": ("https://a.test https://b.test", ["https://a.test", "https://b.test"]),
}


@pytest.mark.parametrize("spellings", SETTINGS)
def test_each_value_is_taken_as_a_flag_a_variable_and_a_config_key(spellings, tmp_path):
    keyword, config = spellings.split()[0].replace("-", "_"), tmp_path / "server.yaml"
    needed = COMPANIONS.get(spellings.split()[0], "").split()
    for name in spellings.split():
        for value in SETTINGS[spellings]:
            text = value if isinstance(value, str) else json.dumps(value)
            flag = [f"--{name}"] if value is True else [f"--{name}", text]
            variable = "LAUNCH_SERVER_" + name.upper().replace("-", "_")
            results = [parse(needed + flag, {}), parse(needed, {variable: text})]
            for key in (name, name.replace("-", "_")):
                config.write_text(f"{key}: {json.dumps(value)}")
                results.append(parse([*needed, "--config", str(config)], {}))
            assert [getattr(settings, keyword) for settings in results] == [value] * 4


@pytest.mark.parametrize("spellings", LISTS)
def test_each_list_is_taken_as_a_flag_and_a_config_key(spellings, tmp_path):
    (words, value), config = LISTS[spellings], tmp_path / "server.yaml"
    needed = COMPANIONS.get(spellings, "").split()
    for name in spellings.split():
        config.write_text(f"{name}: {json.dumps(value)}")
        from_flag = parse([*needed, f"--{name}", *words.split()], {})
        assert from_flag == parse([*needed, "--config", str(config)], {}) != parse(needed, {})


@pytest.mark.parametrize("backend", ["native", "torch_native"])
def test_each_backend_of_the_cpu_starts(tiny_folder, tmp_path, backend):
    flags = ("--device", "cpu", "--attention-backend", backend, "--cache-dir", tmp_path)
    result = run_command(tiny_folder, "--warm-cache", *flags)
    assert result.returncode == 0, result.stderr


def after_breaking_changes(line):
    """Rewrite a line of a record into the form that it has after `BREAKING_CHANGES`."""
    if not PER_MODEL_METRIC.match(line):
        return line
    metric, labels = line.rsplit(" ", 1)
    names = {"model_name", *re.findall(r"\w+", labels)}
    return f"{metric} {{{','.join(sorted(names))}}}"


def test_routes_replies_metrics_and_the_python_api(tmp_path):
    records = sorted(Path(__file__).parent.glob("*/surface.txt"))
    recorded = {line for record in records for line in record.read_text().splitlines()}
    assert records
    assert sorted(set(map(after_breaking_changes, recorded)) - observe(ROOT, tmp_path)) == []


@pytest.mark.parametrize("words", BREAKING_CHANGES)
def test_the_changelog_mentions_each_breaking_change(words):
    assert words in (ROOT / "CHANGELOG.md").read_text(), BREAKING_CHANGES[words]
