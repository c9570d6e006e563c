"""Launch lines of the kinds in vLLM's, SGLang's, Qwen's and the inference gateway's docs."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from launcher import Settings
from launcher.settings.aliases import spellings
from launcher.settings.foreign import FOREIGN
from launcher.settings.option import flag
from launcher.settings.parse import parse
from server.errors import UsageError

MODEL = "Qwen/Qwen3-8B"


def read(line, **variables):
    return parse(shlex.split(line), variables)


def refusal(line):
    with pytest.raises(UsageError) as caught:
        read(line)
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        (f"serve {MODEL} --task embed", {"runner": "pooling"}),
        (f"serve {MODEL} --runner pooling --convert embed", {"runner": "pooling"}),
        (f"serve {MODEL} -tp 2 --dtype float", {"tp_size": 2, "dtype": "float32"}),
        (
            f"serve {MODEL} --enable-chunked-prefill --max_num_batched_tokens 1024 --seed=7",
            {"chunked_prefill_size": 1024, "random_seed": 7},
        ),
        (
            f"--model {MODEL} --tensor-parallel-size 1 --port 8000 --max-num-seq 1024 "
            "--compilation-config 3 --enable-prefix-caching --disable-log-requests",
            {"port": 8000, "max_running_requests": 1024},
        ),
        (
            f"serve --kv-cache-dtype auto {MODEL} --enforce-eager --no-enable-prefix-caching "
            "--max-num-seqs 8 --tokenizer ./mine -pp 1 --block-size 16 --swap-space 4",
            {
                "disable_cuda_graph": True,
                "disable_radix_cache": True,
                "max_running_requests": 8,
                "tokenizer_path": "./mine",
            },
        ),
        (
            f"--model-path={MODEL} --host=0.0.0.0 --dtype=bfloat16 --kv-cache-dtype=auto --tp=1 "
            "--mem-fraction-static=0.90 --dp-size 1 --enable-cache-report",
            {"host": "0.0.0.0", "dtype": "bfloat16", "mem_fraction_static": 0.9},
        ),
        (
            f"serve --enable-auto-tool-choice {MODEL} --language-model-only --no-enforce-eager "
            """--limit-mm-per-prompt '{"image": 0}' --enable-chunked-prefill True """
            "--no-enable-log-requests --api-key=--a_b",
            {"api_key": "--a_b", "language_model_only": True, "limit_mm_per_prompt": {"image": 0}},
        ),
        (
            f"serve {MODEL} --served-model-name a b --gpu-memory-utilization 0.9 "
            "--enable-reasoning --reasoning-parser deepseek_r1 --tool-call-parser hermes",
            {
                "served_model_name": ["a", "b"],
                "gpu_memory_utilization": 0.9,
                "reasoning_parser": "deepseek_r1",
                "tool_call_parser": "hermes",
            },
        ),
        (
            f"-O3 --skip-server-warmup {MODEL} --stream-interval 1 --disable-uvicorn-access-log",
            {"disable_access_log": True},
        ),
        (f"serve -O 2 -O=1 -cc 3 --optimization-level 0 {MODEL}", {}),
        (f"--served-model-name a {MODEL} --tool-call-parser auto", {"served_model_name": "a"}),
        (
            f"""{MODEL} --allowed-origins '["*"]' --allowed-methods '["*"]' """
            """--allowed-headers '["*"]' --enable-request-id-headers""",
            {"allowed_origins": '["*"]'},
        ),
    ],
)
def test_a_launch_line_carries_over(line, meant):
    assert read(line) == Settings(model_path=MODEL, **meant)


@pytest.mark.parametrize(
    ("setting", "values"),
    [
        ("tool_call_parser", "hermes qwen25 qwen qwen3_coder qwen3_xml llama3 llama3_json mistral"),
        ("reasoning_parser", "qwen3 qwen3-thinking deepseek-r1 deepseek_r1"),
    ],
)
def test_the_parsers_have_both_servers_names(setting, values):
    for value in values.split():
        assert getattr(read(f"--{setting} {value}"), setting) == value


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("4k", 4000), ("4K", 4096), ("32.3k", 32300), ("1M", 2**20), ("-1", None), ("auto", None)],
)
def test_sizes_have_vllms_values(text, tokens):
    settings = read(f"--max-model-len {text}", LAUNCH_SERVER_CONTEXT_LENGTH="99")
    assert settings.context_length == tokens


@pytest.mark.parametrize("text", ["k", "4kb", "1.0001k", "-2", "1.2.3k"])
def test_what_is_no_size_is_refused(text):
    assert "--max-model-len must be a whole number" in refusal(f"--max-model-len {text}")


def test_a_vllm_config_file_carries_over(tmp_path):
    path = tmp_path / "vllm.yaml"
    path.write_text(
        f"model: {MODEL}\nuvicorn-log-level: info\nmax_model_len: 8K\nkv-cache-dtype: auto\n"
        "enable-prefix-caching: false\nenable-chunked-prefill: yes\nlimit-mm-per-prompt: {image: 0}"
        "\nserved-model-name: [a, 1.0]"
    )
    meant = Settings(
        model_path=MODEL,
        context_length=8192,
        disable_radix_cache=True,
        limit_mm_per_prompt={"image": 0},
        served_model_name=("a", "1.0"),
    )
    assert read(f"serve --config {path}") == meant
    assert not read(f"--config {path} --enable-prefix-caching").disable_radix_cache
    assert not read(f"--config {path}", LAUNCH_SERVER_ENABLE_PREFIX_CACHING="1").disable_radix_cache
    path.write_text("prot: 1\nkv_cache_dtype: fp8\nno-such: 2")
    faults = refusal(f"--config {path}").splitlines()
    assert [fault.partition(", ")[2][:28] for fault in faults] == [
        "line 1: there is no key 'pro",
        "line 2: kv_cache_dtype: fp8 ",
        "line 3: there is no key 'no-",
    ]


def test_a_model_in_a_folder_named_serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "serve").mkdir()
    assert read(f"serve {MODEL}").model_path == MODEL
    (tmp_path / "serve/config.json").touch()
    assert read("serve").model_path == "serve"


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--kv-cache-dtype fp8", "--dtype"),
        ("--dp-size 2", "one server for each replica"),
        ("--pipeline_parallel_size 2", "--tp-size"),
        ("--no-enable-chunked-prefill", "--chunked-prefill-size -1"),
        ("--enable-chunked-prefill false", "--chunked-prefill-size -1"),
        ("--enable-expert-parallel", "--tp-size"),
        ("--stream-interval 10", "as they come"),
        ("-O 4", "--enforce-eager"),
    ],
)
def test_another_value_than_ours_is_refused_with_a_remedy(flags, remedy):
    cause, _, advice = refusal(f"{MODEL} {flags}").partition(" is not supported. ")
    assert cause == flags
    assert remedy in advice


def test_every_fault_is_named_at_once_and_no_secret_with_it():
    message = refusal("--one 1 --two=hunter2 --port x --dp 2 --hf-token hunter3 -x")
    assert len(message.splitlines()) == 6
    assert all(name in message for name in ("--one", "--two", "--port", "--dp 2", "HF_TOKEN", "-x"))
    assert "hunter" not in message


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("-port", "--port"),
        ("--apikey", "--api-key"),
        ("--context-len", "--context-length"),
        ("--max-modle-len", "--max-model-len"),
        ("--tensor-paralel-size", "--tensor-parallel-size"),
        ("--enable-prefix-cachingg", "--enable-prefix-caching"),
        ("--kv-cache-dtpye", "--kv-cache-dtype"),
    ],
)
def test_a_misspelling_gets_a_hint(typed, meant):
    assert refusal(typed) == f"There is no flag {typed}. Did you mean {meant}?"


@pytest.mark.parametrize(
    "typed",
    [
        "--cp-size",
        "--dcp-size",
        "--enable-radix-cache",
        "--max-prefill-tokens",
        "--max-num-partial-prefills",
        "--disable-cuda-graph-padding",
        "--tokenizer-revision",
        "--chat-template-kwargs",
        "--nccl-port",
        "--cpu-offload-params",
    ],
)
def test_a_flag_that_means_something_else_gets_none(typed):
    assert refusal(typed) == f"There is no flag {typed}. See launch-server --help."


def test_no_foreign_flag_is_also_a_setting():
    assert not spellings().keys() & {name for row in FOREIGN for name in row.names.split()}


def test_the_docs_list_each_foreign_flag_that_can_be_accepted():
    page = (Path(__file__).parents[2] / "docs/reference/compatibility.md").read_text()
    names = [
        name for row in FOREIGN if row.accepted not in ("", "false") for name in row.names.split()
    ]
    assert [name for name in names if not re.search(f"`{flag(name)}[ `]", page)] == []


def test_a_line_of_our_own_flags_imports_neither_the_table_nor_the_help():
    script = (
        "import sys; from launcher.settings.parse import parse; "
        "parse(['serve', 'a/b', '--max_model_len', '4k'], {}); print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not modules & {"argparse", "json", "launcher.settings.foreign"}


def test_the_help_spells_an_opposite_as_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        read("--port x -h")
    assert "--disable-radix-cache, --no-enable-prefix-caching" in capsys.readouterr().out
