"""`launcher.Engine`, against transformers' answers."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

from launcher import Engine, LaunchError, RequestError
from tests.support.gate import Gate
from tests.support.models import reference_logprobs, save_model, tiny_model
from tests.support.pooling import assert_close, hidden_states
from tests.support.process import wait_for

PROMPT = [3, 250, 17, 130]
GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
ENDLESS = GREEDY | {"max_new_tokens": None}


def is_from(model, reply, prompt=PROMPT):
    tokens = reply["output_ids"]
    expected = reference_logprobs(model, prompt + tokens).argmax(1)[len(prompt) - 1 : -1]
    return bool(tokens) and tokens == expected.tolist()


def ranks():
    return [each for each in psutil.Process().children() if "launcher.worker" in each.cmdline()]


def sequences(engine):
    return engine._client.context.frontends.first.admission.sequences


@pytest.fixture(scope="module")
def engine(tiny_folder):
    """Made in a running loop, as in a notebook, and on a thread that then ends."""

    async def make():
        return Engine(model_path=tiny_folder, max_running_requests=4, max_queued_requests=2)

    with ThreadPoolExecutor() as pool:
        engine = pool.submit(asyncio.run, make()).result()
    with engine:
        yield engine


@pytest.fixture
def frozen(engine):
    """While the rank is stopped, a request stays under way for as long as a test needs."""
    (rank,) = ranks()
    rank.suspend()
    yield rank
    rank.resume()


def test_one_prompt_gets_one_reply(engine, tiny, capsys):
    reply = engine.generate(PROMPT, GREEDY, return_logprob=True, rid="mine")
    expected = reference_logprobs(tiny, PROMPT + reply["output_ids"]).max(1).values[3:-1]
    logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert reply["meta_info"]["id"] == "mine"
    assert engine.generate("Hello", GREEDY)["meta_info"]["prompt_tokens"] == 5
    assert is_from(tiny, engine.generate(input_ids=list(np.array(PROMPT)), sampling_params=GREEDY))
    assert is_from(tiny, engine.generate(prompt=PROMPT, sampling_params=GREEDY))
    assert "prompt/s" not in capsys.readouterr().err


def test_a_list_longer_than_the_queue_and_the_routes_limit_comes_back_in_order(engine, capsys):
    prompts = ["x" * (1 + index % 7) for index in range(1030)]
    params = [GREEDY | {"max_new_tokens": 1 + (index % 50 == 0) * 9} for index in range(1030)]
    metas = [reply["meta_info"] for reply in engine.generate(iter(prompts), params, rid="a")]
    assert [(meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) for meta in metas] == [
        (f"a_{index}", len(prompts[index]), params[index]["max_new_tokens"])
        for index in range(1030)
    ]
    assert "1030/1030" in capsys.readouterr().err


def test_a_prompts_samples_are_side_by_side(engine, tiny, capsys):
    prompts = np.array([PROMPT, PROMPT[::-1]])
    replies = engine.generate(prompts, GREEDY | {"n": 7}, progress_bar=False)
    assert [is_from(tiny, reply) for reply in replies] == [True] * 7 + [False] * 7
    assert engine.generate([]) == engine.chat([]) == []
    assert "prompt/s" not in capsys.readouterr().err


def test_any_thread_may_call_it_with_or_without_a_loop(engine, tiny):
    def generate(first):
        prompts = [[first, token] for token in range(8)]
        return zip(engine.generate(prompts, GREEDY), prompts, strict=True)

    async def in_a_loop(first):
        return generate(first)

    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(generate, first) for first in range(3)]
        results = [asyncio.run(in_a_loop(3)), *(call.result() for call in calls)]
    assert all(is_from(tiny, *pair) for pairs in results for pair in pairs)


def test_chat_goes_through_the_template(engine):
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "Bye now")]
    texts = [f"<|user|>{chat[0]['content']}</s><|assistant|>" for chat in chats]
    expected = [reply["text"] for reply in engine.generate(texts, GREEDY)]
    replies = [*engine.chat(chats, GREEDY), engine.chat(chats[0], temperature=0, max_tokens=4)]
    contents = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert contents == [*expected, expected[0]]


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (("a", {"temperature": -1}), {}, "sampling_params.temperature"),
        (("a", {"temperature": float("nan")}), {}, "not valid JSON"),
        (("a", {"stop": {"b"}}), {}, "A set cannot"),
        (("a",), {"temperature": 0}, "no parameter temperature. .* sampling_params"),
        (("a",), {"stream": True}, "whole replies"),
        (("a",), {"text": "b"}, "Give one of"),
        (("a",), {"priority": "high"}, "priority: Input should be a valid integer"),
        ((["a", "b"], [GREEDY]), {}, "1 entries for 2 prompts"),
    ],
)
def test_bad_input_is_refused(engine, arguments, keywords, message):
    with pytest.raises(RequestError, match=message):
        engine.generate(*arguments, **keywords)


def test_a_bad_prompt_is_named_and_the_finished_replies_are_kept(engine, tiny):
    with pytest.raises(ValueError, match=r"^Prompt 30: ") as caught:
        engine.generate([PROMPT] * 30 + [[9999]] + [PROMPT] * 30, GREEDY)
    assert caught.value.index == 30
    assert all(is_from(tiny, caught.value.replies[index]) for index in range(20))
    assert sequences(engine) == 0


def test_errors_can_take_the_place_of_replies(engine, tiny):
    replies = engine.generate([[9999], PROMPT], GREEDY | {"n": 2}, return_errors=True)
    assert [(type(error), error.index) for error in replies[:2]] == [(RequestError, 0)] * 2
    assert [is_from(tiny, reply) for reply in replies[2:]] == [True] * 2
    assert "temperature" in str(engine.generate("a", {"temperature": -1}, return_errors=True))
    chats = [[{"role": role, "content": "Hi"}] for role in ("user", "nobody")]
    reply, error = engine.chat(chats, GREEDY, return_errors=True)
    assert (reply["usage"]["completion_tokens"], error.index) == (4, 1)


def test_encode_embeds_one_prompt_or_many(tiny, tiny_folder):
    state = hidden_states(tiny.model, PROMPT)[-1]
    with Engine(tiny_folder, is_embedding=True) as embedder:
        assert_close(embedder.encode(PROMPT)["embedding"], state / state.norm())
        text, error, ids = embedder.encode(["Hello", [9999], PROMPT], return_errors=True)
        with pytest.raises(RequestError, match="no parameter temperature"):
            embedder.encode("Hello", temperature=0)
    assert (text["meta_info"]["prompt_tokens"], error.index) == (5, 1)
    assert_close(ids["embedding"], state / state.norm())


def test_ctrl_c_ends_the_call_and_not_the_engine(engine, tiny, frozen):
    def interrupt():
        wait_for(lambda: sequences(engine))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        engine.generate([PROMPT] * 100, ENDLESS)
    wait_for(lambda: sequences(engine) == 0)
    frozen.resume()
    assert is_from(tiny, engine.generate(PROMPT, GREEDY))


def version(reply):
    return reply["meta_info"]["weight_version"]


def test_each_reply_names_the_weights_that_made_it(engine, tiny, tiny_folder, tmp_path):
    other_folder = save_model(other := tiny_model(seed=1), tmp_path)
    models = {"0": tiny, "1": other}
    replies = [engine.generate(PROMPT, GREEDY)]
    with ThreadPoolExecutor() as pool:
        update = pool.submit(engine.update_weights_from_disk, other_folder)
        while not update.done():  # some are held by the update, and then run on the new weights
            replies += engine.generate([PROMPT] * 3, GREEDY, progress_bar=False)
    replies.append(engine.generate(PROMPT, GREEDY))
    assert (version(replies[0]), update.result()["success"], version(replies[-1])) == (
        "0",
        True,
        "1",
    )
    distinct = {(version(reply), *reply["output_ids"]): reply for reply in replies}
    assert [is_from(models[version(reply)], reply) for reply in distinct.values()] == [True] * 2

    with pytest.raises(RequestError, match="nothing"):
        engine.update_weights_from_disk(tmp_path / "nothing", weight_version=99)
    for name, expected in [("warm-up", "warm-up"), (None, "2"), (10, "10"), (None, "11")]:
        engine.update_weights_from_disk(other_folder, weight_version=name)
        assert version(engine.generate(PROMPT, GREEDY)) == expected

    engine.release_memory_occupation()
    engine.update_weights_from_disk(tiny_folder)
    with pytest.raises(LaunchError, match="asleep"):
        engine.generate([PROMPT])
    engine.resume_memory_occupation()
    assert is_from(tiny, reply := engine.generate(PROMPT, GREEDY))
    assert version(reply) == "12"


def test_an_update_may_end_the_running_requests_unless_it_is_refused(engine, tiny_folder):
    before = version(engine.generate(PROMPT, GREEDY))
    with ThreadPoolExecutor() as pool:
        call = pool.submit(engine.generate, PROMPT, ENDLESS | {"n": 100})
        wait_for(lambda: sequences(engine))
        with pytest.raises(RequestError):
            engine.update_weights_from_disk(tiny_folder / "nothing", abort_all_requests=True)
        assert sequences(engine)
        engine.update_weights_from_disk(tiny_folder, abort_all_requests=True)
    assert call.result()[-1]["meta_info"]["finish_reason"]["message"].endswith("the weights.")
    assert {version(reply) for reply in call.result()} == {before}


@pytest.mark.parametrize("setting", [{"port": 8000}, {"warm_cache": True}, {"tp_size": 0}])
def test_a_setting_that_cannot_apply_is_refused(tiny_folder, setting):
    with pytest.raises(LaunchError, match=next(iter(setting)).replace("_", ".")):
        Engine(tiny_folder, **setting)


def test_a_failed_start_leaves_no_rank(tmp_path):
    before = ranks()
    with pytest.raises(LaunchError, match="nothing"):
        Engine(tmp_path / "nothing")
    assert ranks() == before


def test_a_dead_rank_fails_every_call_and_the_engine_is_then_freed(tiny_folder):
    before = ranks()
    with Engine(tiny_folder) as engine, ThreadPoolExecutor() as pool:
        (rank,) = set(ranks()) - set(before)
        rank.suspend()
        call = pool.submit(engine.generate, [PROMPT] * 3)
        wait_for(partial(sequences, engine))
        rank.kill()
        for attempt in (call.result, partial(engine.generate, "a")):
            with pytest.raises(LaunchError, match="Rank 0 was killed"):
                attempt()
    frontend = weakref.ref(engine._client.context.frontends.first)
    del engine, call, attempt
    gc.collect()  # runs the engine's finalizer, which lets go of the rest
    gc.collect()
    assert frontend() is None


SCRIPT = """
import psutil, sys, threading, launcher
try:
    engine = launcher.Engine(sys.argv[1])
except KeyboardInterrupt:
    print(psutil.Process().children(), "launch-server" in str(threading.enumerate()))
else:
    replies = engine.generate(["a", "b"], {"max_new_tokens": 1})
    print(len(replies), {"torch", "fastapi"} & sys.modules.keys())
    processes = [psutil.Process(), *psutil.Process().children()]
    print([connection for each in processes for connection in each.net_connections()])
"""


def test_ctrl_c_during_the_start_leaves_nothing_behind(tiny_folder, tmp_path):
    gate = Gate(tmp_path, "import")
    command, env = [sys.executable, "-c", SCRIPT, tiny_folder], os.environ | gate.env
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, process_group=0, **pipes) as script:
        wait_for(psutil.Process(script.pid).children)
        os.killpg(script.pid, signal.SIGINT)
        output, log = script.communicate(timeout=30)
    assert (script.returncode, output, "Traceback" in log) == (0, "[] False\n", False)


def test_a_script_needs_no_port_no_torch_no_fastapi_and_no_shutdown(tiny_folder):
    command = [sys.executable, "-c", SCRIPT, tiny_folder]
    script = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert script.stdout == "2 set()\n[]\n"
    assert script.stderr.endswith("Stopped\n")
