import psutil
import pytest
import torch

from tests.support import engine
from tests.support.editing import take_tensors, to_fp8
from tests.support.models import reference_logprobs, save_model, tiny_hybrid, tiny_model, tiny_moe
from tests.support.process import ServerProcess
from tests.support.serving import SHARDED_PROMPT, assert_server_matches


@pytest.mark.parametrize(
    ("size", "mode", "family", "overrides"),
    [
        (2, "serial", "llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 259}),
        (2, "overlap", "qwen2", {"intermediate_size": 97}),
        (4, "stream", "qwen3", {"tie_word_embeddings": True}),  # two ranks to each KV head
    ],
)
def test_small_models_match_transformers(size, mode, family, overrides, tmp_path):
    model = tiny_model(family, **overrides)
    flags = ("--tp-size", size, "--startup-weight-load-mode", mode, "--chunked-prefill-size", 16)
    with ServerProcess(save_model(model, tmp_path), *flags) as server:
        assert_server_matches(server.wait_ready(), lambda tokens: reference_logprobs(model, tokens))
        assert_server_matches(
            server.wait_settled(), lambda tokens: reference_logprobs(model, tokens)
        )
        sockets = [c for rank in server.ranks() for c in rank.net_connections()]
        assert any(c.status == psutil.CONN_LISTEN for c in sockets)
        assert all(c.laddr.ip.endswith(("127.0.0.1", "::1")) for c in sockets)


def test_experts_and_a_window_through_an_update_and_a_sleep(tmp_path):
    old, new = (
        tiny_moe("qwen2_moe", seed, use_sliding_window=True, sliding_window=9) for seed in (0, 1)
    )
    fused = save_model(new, tmp_path / "new", save_original_format=False)
    flags = ("--tp-size", 2, "--chunked-prefill-size", 16, "--admin-api-key", "key")
    with ServerProcess(save_model(old, tmp_path / "old"), *flags) as server:

        def admin(path, **body):
            server.http.post(
                path, json=body, headers={"Authorization": "Bearer key"}
            ).raise_for_status()

        assert_server_matches(server.wait_ready(), lambda tokens: reference_logprobs(old, tokens))
        admin("/update_weights_from_disk", model_path=str(fused))
        assert_server_matches(server, lambda tokens: reference_logprobs(new, tokens))
        admin("/release_memory_occupation")
        admin("/resume_memory_occupation")
        assert_server_matches(server, lambda tokens: reference_logprobs(new, tokens))


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("qwen3_5_text", "stream"),
        pytest.param("qwen3_5_moe_text", "serial", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_next", "overlap", marks=pytest.mark.exhaustive),
    ],
)
def test_hybrids_forget_their_snapshots_at_an_update_and_a_sleep(tmp_path, family, mode):
    old, new = tiny_hybrid(family), tiny_hybrid(family, seed=1)
    flags = ("--tp-size", 2, "--chunked-prefill-size", 12, "--admin-api-key", "key")
    flags += ("--startup-weight-load-mode", mode)
    with ServerProcess(save_model(old, tmp_path / "old"), *flags) as server:

        def admin(path, **body):
            headers = {"Authorization": "Bearer key"}
            server.http.post(path, json=body, headers=headers).raise_for_status()

        def check(model):
            for cached in (0, 16):
                sampling = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
                body = {
                    "input_ids": SHARDED_PROMPT,
                    "sampling_params": sampling,
                    "return_logprob": True,
                }
                meta = server.http.post("/generate", json=body).json()["meta_info"]
                ours, tokens, _ = zip(*meta["output_token_logprobs"], strict=True)
                expected = reference_logprobs(model, [*SHARDED_PROMPT, *tokens])[-5:-1].amax(1)
                assert meta["cached_tokens"] == cached
                torch.testing.assert_close(torch.tensor(ours), expected, atol=1e-3, rtol=0)
            assert_server_matches(server, lambda tokens: reference_logprobs(model, tokens))

        server.wait_ready()
        check(old)
        admin("/update_weights_from_disk", model_path=str(save_model(new, tmp_path / "new")))
        check(new)
        admin("/release_memory_occupation")
        admin("/resume_memory_occupation")
        check(new)


def test_fp8_slices_that_cut_through_scale_blocks_from_a_pickle(tmp_path):
    model = tiny_model(hidden_size=128, intermediate_size=384, head_dim=64, num_hidden_layers=1)
    to_fp8(save_model(model, tmp_path), "fp8", "block")
    alone = engine.load(engine.plan_for(tmp_path))
    torch.save(take_tensors(tmp_path), tmp_path / "pytorch_model.bin")
    with ServerProcess(tmp_path, "--tp-size", 2, "--load-format", "pt") as server:
        assert_server_matches(server.wait_ready(), lambda tokens: engine.forward(alone, tokens))


@pytest.mark.exhaustive
def test_smollm2_on_three_ranks(smollm2_folder):
    from transformers import AutoModelForCausalLM

    plan = engine.plan_for(smollm2_folder, tp_size=3)
    whole = engine.plan_for(smollm2_folder).weight_bytes(0)
    assert [plan.weight_bytes(rank) / whole for rank in range(3)] == pytest.approx(
        [1 / 3] * 3, 0.01
    )
    model = AutoModelForCausalLM.from_pretrained(smollm2_folder, dtype=torch.float32)
    with ServerProcess(smollm2_folder, "--tp-size", 3, "--dtype", "float32") as server:
        prompt = [504, 3575, 282, 4649, 314, 30000, 45000]
        assert_server_matches(server.wait_ready(), lambda t: reference_logprobs(model, t), prompt)
