"""A server with one CPU rank works where torch cannot be imported, and refuses the rest by name."""

import json

import pytest

from tests.support.adapters import RECIPES, assert_scores, tune
from tests.support.editing import to_fp8, to_mistral, to_pickle
from tests.support.int4 import Scheme, to_int4
from tests.support.models import copy_checkpoint, save_model, tiny_hybrid, tiny_model, tiny_moe
from tests.support.pooling import save_embedder
from tests.support.process import ServerProcess, run_command
from tests.support.serving import ADMIN_FLAGS, admin, update
from tests.support.speculation import ReferenceMtp

PROMPT = [5, 6, 7, 8] * 5
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "sampling_seed": 1}
SAMPLING |= {"repetition_penalty": 1.2, "logit_bias": {"9": 2}, "min_new_tokens": 8}


@pytest.fixture
def no_torch(tmp_path):
    """Return the variables that hide torch from a server and from all of its children."""
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    return {"PYTHONPATH": str(site)}


def generate(server, **body):
    body = {"input_ids": PROMPT, "return_logprob": True, "logprob_start_len": 0} | body
    response = server.http.post("/generate", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def assert_serves(server, **body):
    reply = generate(server, sampling_params=SAMPLING | {"max_new_tokens": 8}, **body)
    assert len(reply["output_ids"]) == 8
    return reply


def test_every_family_and_quantization(no_torch, tmp_path):
    folders = {
        "moe": save_model(tiny_moe("qwen2_moe"), tmp_path / "moe"),
        "hybrid": save_model(tiny_hybrid("qwen3_next").bfloat16(), tmp_path / "hybrid"),
        "mistral": save_model(tiny_model("mistral"), tmp_path / "mistral"),
    }
    to_mistral(folders["mistral"])
    for layout in ("awq", "gptq", "w4a16", "fp8"):
        folders[layout] = folder = save_model(tiny_model("qwen3"), tmp_path / layout)
        to_fp8(folder, "fp8", "tensor") if layout == "fp8" else to_int4(folder, Scheme(layout))
    save_embedder(embedder := tmp_path / "embedder")
    names = [f"{name}={folder}" for name, folder in (folders | {"embedder": embedder}).items()]
    with ServerProcess("--models", *names, "--dtype", "float16", env=no_torch) as server:
        for name in folders:
            assert_serves(server.wait_ready(), model=name, top_logprobs_num=2)
        vectors = server.http.post("/v1/embeddings", json={"model": "embedder", "input": "Hi"})
        assert len(vectors.json()["data"][0]["embedding"]) == 64


def test_adapters_grammars_speculation_updates_and_sleep(tiny, tiny_folder, no_torch, tmp_path):
    tuned = tune(tiny, tmp_path / "adapter", **RECIPES["all"])
    flags = ["--lora-paths", f"tuned={tuned.folder}", "--speculative-algorithm", "STANDALONE"]
    flags += ["--speculative-draft-model-path", tiny_folder, *ADMIN_FLAGS]
    with ServerProcess(tiny_folder, *flags, env=no_torch) as server:
        reply = assert_serves(server.wait_ready(), lora_path="tuned")
        logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert_scores(tuned.model, PROMPT, reply["output_ids"], logprobs)
        constrained = server.generate("Hi", json_schema=json.dumps({"enum": [12, 34]}))
        assert constrained["text"] in ("12", "34")
        update(server, copy_checkpoint(tiny_folder, tmp_path / "copy")).raise_for_status()
        admin(server, "/release_memory_occupation").raise_for_status()
        admin(server, "/resume_memory_occupation").raise_for_status()
        assert assert_serves(server, lora_path="tuned")["output_ids"] == reply["output_ids"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--dequantize", "--speculative-algorithm", "NGRAM"],
        ["--load-format", "dummy", "--startup-weight-load-mode", "serial"],
        ["--speculative-algorithm", "NEXTN"],
    ],
    ids=lambda flags: flags[-1],
)
def test_other_ways_to_load(flags, no_torch, tmp_path):
    folder = save_model(model := tiny_hybrid(), tmp_path / "model")
    if "--dequantize" in flags:
        to_int4(folder, Scheme("gptq", act_order=True), suffixes=("gate_proj.weight",))
    else:
        ReferenceMtp(model).save(folder)
    with ServerProcess(folder, *flags, env=no_torch) as server:
        assert_serves(server.wait_ready())


@pytest.mark.parametrize(
    "flags",
    [
        ["--device", "cuda"],
        ["--tp-size", "2"],
        ["--nnodes", "2", "--tp-size", "2", "--dist-init-addr", "127.0.0.1:1"],
        ["--attention-backend", "torch_native"],
        ["--load-format", "fastsafetensors"],
    ],
    ids=lambda flags: flags[0],
)
def test_a_setting_that_needs_torch_is_refused_by_name(flags, tiny_folder, no_torch):
    result = run_command(tiny_folder, "--port", 0, *flags, env=no_torch)
    assert result.returncode == 1
    assert f"{flags[0]} {flags[1]} needs torch, which is not installed" in result.stderr


def test_a_pickle_is_refused_by_name_but_a_job_needs_no_torch(tiny_folder, no_torch, tmp_path):
    to_pickle(folder := copy_checkpoint(tiny_folder, tmp_path / "model"))
    result = run_command(folder, "--port", 0, env=no_torch)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert f"{folder}/pytorch_model.bin needs torch" in result.stderr
    assert run_command(folder, "--download-only", "--tp-size", 2, env=no_torch).returncode == 0
    result = run_command(folder, "--dry-run", "--tp-size", 2, env=no_torch)
    assert (result.returncode, result.stderr.count("needs torch")) == (0, 2)
