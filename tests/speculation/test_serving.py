"""Real servers with each algorithm, beside one with none."""

import re

import pytest

from tests.support.models import save_model, tiny_hybrid
from tests.support.process import ServerProcess, run_command
from tests.support.serving import ADMIN_FLAGS, admin, metric_value, update
from tests.support.speculation import ReferenceMtp, answers

EXHAUSTIVE = pytest.mark.exhaustive
# Few tokens are likely, so that a lookup finds matches and a random draft is sometimes right.


@pytest.mark.parametrize(
    ("algorithm", "ranks"),
    [
        ("NEXTN", 1),
        *(pytest.param(name, 1, marks=EXHAUSTIVE) for name in ("NGRAM", "STANDALONE")),
        *(pytest.param(name, 2, marks=EXHAUSTIVE) for name in ("NGRAM", "STANDALONE", "NEXTN")),
    ],
)
def test_a_servers_life(hybrid_folder, tiny_folder, tmp_path, algorithm, ranks):
    ReferenceMtp(other := tiny_hybrid(seed=1)).save(save_model(other, tmp_path))
    common = [hybrid_folder, "--tp-size", ranks, *ADMIN_FLAGS]
    flags = ["--speculative-algorithm", algorithm]
    flags += ["--speculative-draft-model-path", tiny_folder] * (algorithm == "STANDALONE")
    with ServerProcess(*common) as plain, ServerProcess(*common, *flags) as server:
        assert answers(server.wait_ready()) == (first := answers(plain.wait_ready()))
        assert metric_value(server, "draft_tokens_total") >= metric_value(
            server, "draft_accepted_tokens_total"
        )
        assert (
            metric_value(server, "draft_length")
            > 0
            <= metric_value(server, "draft_acceptance_ratio")
        )
        assert "draft_tokens" not in plain.http.get("/metrics").text
        for each in (plain, server):
            assert update(each, tmp_path).status_code == 200
        for route in ("/release_memory_occupation", "/resume_memory_occupation"):
            assert admin(server, route).status_code == 200
        assert answers(server) == answers(plain) != first


@EXHAUSTIVE
def test_an_update_without_the_mtp_layer_is_refused(hybrid_folder, hybrid, tmp_path):
    with ServerProcess(hybrid_folder, "--draft-model-idx", 0, *ADMIN_FLAGS) as server:
        before = answers(server.wait_ready())
        assert (
            "no multi-token-prediction layer" in update(server, save_model(hybrid, tmp_path)).text
        )
        assert answers(server) == before


@EXHAUSTIVE
@pytest.mark.parametrize("remote", ["model", "draft", "model and draft"])
def test_from_a_bucket(bucket, hybrid_folder, tiny_folder, remote):
    folders = {"model": hybrid_folder, "draft": tiny_folder}
    model, draft = (bucket.upload(f, name) if name in remote else f for name, f in folders.items())
    with ServerProcess(model, "--speculative-draft-model-path", draft, *ADMIN_FLAGS) as server:
        before = answers(server.wait_ready())
        assert metric_value(server, "draft_tokens_total")
        for route in ("/release_memory_occupation", "/resume_memory_occupation"):
            assert admin(server, route).status_code == 200
        assert answers(server) == before


@EXHAUSTIVE
def test_several_models_share_a_draft(hybrid_folder, tiny_folder):
    models = ["--models", f"a={hybrid_folder}", f"b={tiny_folder}", "--max-loaded-models", 1]
    with ServerProcess(*models, "--speculative-draft-model-path", tiny_folder) as server:
        server.wait_ready()
        body = {"prompt": "abc", "max_tokens": 40, "temperature": 0}
        replies = [server.http.post("/v1/completions", json=body | {"model": m}) for m in "abab"]
        texts = [each.json()["choices"][0]["text"] for each in replies]
        assert texts[:2] == texts[2:]
        drafted = re.findall(
            r"(?m)^launch_server_draft_tokens_total{.*} (.*)", server.http.get("/metrics").text
        )
        assert len(drafted) == 2 and all(map(float, drafted))


def test_a_dry_run_shows_the_draft(hybrid_folder, tiny_folder):
    done = run_command(hybrid_folder, "--dry-run", "--speculative-draft-model-path", tiny_folder)
    assert re.search(rf"draft model +{tiny_folder}: llama, 2 layers", done.stdout), done.stderr


@EXHAUSTIVE
def test_a_real_model_quotes_the_same_with_lookup(smollm2_folder):
    text = "The harbour opens at six, and the first ferry leaves for the islands at half past. " * 3
    with (
        ServerProcess(smollm2_folder) as plain,
        ServerProcess(smollm2_folder, "--speculative-algorithm", "NGRAM") as server,
    ):
        replies = [each.wait_ready().generate(text, max_new_tokens=60) for each in (plain, server)]
        assert replies[0]["output_ids"] == replies[1]["output_ids"]
        assert metric_value(server, "draft_accepted_tokens_total") > 30
