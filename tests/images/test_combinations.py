"""Images together with other features, on real servers whose answers must equal transformers'."""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from tests.support.adapters import tune
from tests.support.editing import edit_tensors
from tests.support.gate import Gate
from tests.support.image_reference import FILES, Reference
from tests.support.image_requests import PLACEHOLDER, base64_of
from tests.support.library_formats import compress, restore
from tests.support.models import tiny_hybrid
from tests.support.process import ServerProcess
from tests.support.speculation import ReferenceMtp
from tests.support.vision import FAMILIES, IMAGE_PAD, tiny_vision_model

pytestmark = pytest.mark.exhaustive

FLAGS = ("--device", "cpu", "--chunked-prefill-size", 48, "--context-length", 512)
FLAGS += ("--enable-admin-routes",)
SAMPLING = {"max_new_tokens": 24, "ignore_eos": True, "logit_bias": {IMAGE_PAD: -100}}
REGEX = "(ab|c){30}"
CASES = [  # the text, its files, and further sampling keys
    (f"One {PLACEHOLDER}?", FILES[:1], {"temperature": 0}),
    (f"{PLACEHOLDER}a{PLACEHOLDER}{PLACEHOLDER}", FILES, {"temperature": 0}),
    (f"Three samples of {PLACEHOLDER}", FILES[2:], {"temperature": 1, "n": 3}),
    (f"One {PLACEHOLDER}?", FILES[:1], {"regex": REGEX, "ignore_eos": False}),
    (f"abcabc{PLACEHOLDER}abcabc", FILES[1:2], {"temperature": 0, "frequency_penalty": 0.5}),
]


def body_of(reference, text, files, sampling):
    return {
        "input_ids": reference.tokenizer.encode(text, add_special_tokens=False),
        "image_data": list(map(base64_of, files)),
        "sampling_params": SAMPLING | sampling,
        "return_logprob": True,
    }


def ask(server, reference, case, **keys):
    response = server.http.post("/generate", json=body_of(reference, *case) | keys)
    assert response.status_code == 200, response.text
    return replies if isinstance(replies := response.json(), list) else [replies]


def assert_right(reference, case, replies):
    text, files, sampling = case
    for reply in replies:
        meta = reply["meta_info"]
        served = [
            entry[0] for entry in meta["input_token_logprobs"] + meta["output_token_logprobs"]
        ]
        _, expected = reference.score(text, files, reply["output_ids"])
        assert served and served == pytest.approx(expected[-len(served) :], abs=2e-3)
        assert "regex" not in sampling or re.fullmatch("(ab|c)+a?", reply["text"])


def assert_all_cases(server, reference, **keys):
    """Send the cases at once. Half of them score their prompts, and half may reuse a prefix."""
    with ThreadPoolExecutor(2 * len(CASES)) as threads:
        sent = [
            (case, threads.submit(ask, server, reference, case, logprob_start_len=start, **keys))
            for start in (-1, 1)
            for case in CASES
        ]
    for case, future in sent:
        assert_right(reference, case, future.result())


def post(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_through_an_update_and_a_release(family, tmp_path):
    old, new = (Reference(family, tmp_path / str(seed), seed) for seed in (0, 1))
    with ServerProcess(old.folder, *FLAGS, "--tp-size", 2, "--max-total-tokens", 640) as server:
        assert_all_cases(server.wait_ready(), old)
        post(server, "/update_weights_from_disk", model_path=str(new.folder))
        assert_all_cases(server, new)
        post(server, "/release_memory_occupation")
        post(server, "/resume_memory_occupation")
        assert_all_cases(server, new)


@pytest.mark.parametrize(
    ("family", "algorithm", "tp_size"),
    [("qwen3_5", "NEXTN", 2), ("qwen3_vl", "STANDALONE", 1), ("qwen3_5", "STANDALONE", 2)],
)
def test_speculation(family, algorithm, tp_size, tmp_path):
    reference, gate = Reference(family, folder := tmp_path / "model"), Gate(tmp_path)
    gate.always_draft()
    flags = ["--speculative-algorithm", algorithm, "--tp-size", tp_size]
    if algorithm == "NEXTN":
        ReferenceMtp(tiny_hybrid(f"{family}_text")).save(folder)
    else:
        flags += ["--speculative-draft-model-path", folder]
    with ServerProcess(folder, *FLAGS, *flags, env=gate.env) as server:
        assert_all_cases(server.wait_ready(), reference)
        case = (*CASES[0][:2], {"temperature": 0, "max_new_tokens": 300})
        assert_right(reference, case, ask(server, reference, case))
        metrics = server.http.get("/metrics").text
        assert float(re.search(r"^launch_server_draft_tokens_total.* (\S+)$", metrics, re.M)[1])


@pytest.mark.parametrize(
    ("family", "preset", "tp_size"), [("qwen3_vl_moe", "NVFP4", 1), ("qwen3_5_moe", "W8A8", 2)]
)
def test_a_large_adapter_on_a_quantized_model(family, preset, tp_size, tmp_path):
    reference = Reference(family, tmp_path / "base")
    with torch.inference_mode(False), torch.no_grad():
        original = load_file(reference.folder / "model.safetensors")
        with edit_tensors(reference.folder) as tensors:
            tower = {name: tensors.pop(name) for name in original if ".visual." in name}
            layers = compress(tensors, preset, reference.folder)
            tensors.update(tower)
        state = original | {name: restore(layer) for name, layer in layers.items()}
        base = type(reference.model).from_pretrained(
            None, config=reference.model.config, state_dict=state, experts_implementation="eager"
        )
    tuned = tune(
        base,
        tmp_path / "adapter",
        target_modules=["q_proj", "o_proj", "embed_tokens"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        modules_to_save=["lm_head"],
    )
    flags = ["--lora-paths", f"tuned={tuned.folder}", "--tp-size", tp_size]
    with ServerProcess(reference.folder, *FLAGS, *flags) as server:
        for reference.model, adapter in [(base, ""), (tuned.model, "tuned")]:
            assert_all_cases(server.wait_ready(), reference, lora_path=adapter)


def test_an_update_keeps_the_preprocessor_config_if_it_has_none(tmp_path):
    reference, update = Reference("qwen3_vl", tmp_path / "old"), tmp_path / "update"
    reference.model = tiny_vision_model(seed=1)
    reference.model.save_pretrained(update)
    with ServerProcess(reference.folder, *FLAGS) as server:
        for _ in range(2):
            post(server.wait_ready(), "/update_weights_from_disk", model_path=str(update))
            assert_right(reference, CASES[0], ask(server, reference, CASES[0]))
            post(server, "/release_memory_occupation")
            post(server, "/resume_memory_occupation")
            assert_right(reference, CASES[0], ask(server, reference, CASES[0]))


def test_an_update_still_gives_the_cause_of_a_missing_tower(tmp_path):
    faulty, update = (Reference("qwen3_vl", tmp_path / name) for name in ("faulty", "update"))
    (faulty.folder / "preprocessor_config.json").write_text("{")
    with ServerProcess(faulty.folder, *FLAGS) as server:
        for _ in range(2):
            post(server.wait_ready(), "/update_weights_from_disk", model_path=str(update.folder))
            response = server.http.post("/generate", json=body_of(update, *CASES[0]))
            assert re.search("not valid JSON.* restart the server", response.text)


def test_models_that_evict_each_other(tmp_path):
    families = {"a": "qwen3_vl", "b": "qwen3_vl", "c": "qwen3_5"}
    references = {
        name: Reference(family, tmp_path / name, seed)
        for seed, (name, family) in enumerate(families.items())
    }
    models = [f"{name}={tmp_path / name}" for name in references]
    with ServerProcess("--models", *models, "--max-loaded-models", 1, *FLAGS) as server:
        server.wait_ready()
        for _ in range(2):
            with ThreadPoolExecutor(len(models)) as threads:
                sent = [
                    (reference, threads.submit(ask, server, reference, CASES[1], model=name))
                    for name, reference in references.items()
                ]
            for reference, future in sent:
                assert_right(reference, CASES[1], future.result())


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_aborts_pauses_and_updates_among_requests(family, tmp_path):
    references = [Reference(family, tmp_path / str(seed), seed) for seed in (0, 1)]
    flags = [*FLAGS, "--tp-size", 2, "--max-total-tokens", 640]
    with ServerProcess(references[0].folder, *flags) as server, ThreadPoolExecutor(8) as threads:
        server.wait_ready()
        sent, rng, version = [], random.Random(0), 0
        for turn in range(12):
            sent += [(case, threads.submit(ask, server, references[0], case)) for case in CASES]
            time.sleep(rng.random() / 10)
            if turn % 4 == 0:
                post(server, "/abort_request", abort_all=True)
            elif turn % 4 == 1:
                post(server, "/pause_generation")
                post(server, "/continue_generation")
            elif turn % 4 == 2:
                server.http.post("/flush_cache")
            else:
                path = str(references[(version := version + 1) % 2].folder)
                post(
                    server,
                    "/update_weights_from_disk",
                    model_path=path,
                    weight_version=str(version),
                )
        for case, future in sent:
            for reply in future.result():
                if reply["output_ids"]:
                    version = int(reply["meta_info"]["weight_version"])
                    assert_right(references[version % 2], case, [reply])
