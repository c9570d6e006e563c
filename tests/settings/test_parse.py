import pytest

from launcher import Settings
from launcher.settings.aliases import ALIASES, names_of, spellings
from launcher.settings.fields import commit_threads, masked, options
from launcher.settings.groups import GROUPS, members
from launcher.settings.parse import parse
from server.errors import UsageError


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "server.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return ["--config", str(path)]

    return write


def test_flags_beat_variables_which_beat_the_file(config):
    file = config("port: 1\nhost: a\nlog_level: debug\ndisable-radix-cache: true\n")
    variables = {"LAUNCH_SERVER_PORT": "2", "LAUNCH_SERVER_HOST": "b"}
    settings = parse([*file, "--port=3"], variables)
    assert (settings.port, settings.host, settings.log_level) == (3, "b", "debug")
    assert settings.disable_radix_cache


def test_an_sglang_launch_line_carries_over():
    line = (
        "--model Qwen/Qwen3-32B --tp 2 --dtype half --cuda-graph-max-bs-decode 16 --enable-metrics "
        "--trust-remote-code --chunked-prefill-size -1 "
        '--model-loader-extra-config {"num_threads":3}'
    )
    settings = parse(line.split(), {})
    assert settings.model_path == "Qwen/Qwen3-32B"
    assert (settings.tp_size, settings.cuda_graph_max_bs, commit_threads(settings)) == (2, 16, 3)


def test_what_a_service_of_the_same_name_injects_is_ignored():
    injected = {
        "LAUNCH_SERVER_PORT": "tcp://10.0.0.7:80",
        "LAUNCH_SERVER_SERVICE_HOST": "10.0.0.7",
        "LAUNCH_SERVER_PORT_80_TCP_PORT": "80",
    }
    assert parse([], injected) == Settings()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(config, encoding):
    text = "---\r\nmodel: ./modèle  # local\r\nrevision: 0123\r\napi-key: no\r\ncontext-length:\r\n"
    text += "model-loader-extra-config:\r\n  enable_multithread_load: false\r\n"
    settings = parse(config(text.encode(encoding)), {})
    assert (settings.model_path, settings.revision, settings.api_key) == ("./modèle", "0123", "no")
    assert commit_threads(settings) == 1


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--prot 1", "no flag --prot. Did you mean --port?"),
        ("--port x", "--port must be a whole number from 0 to 65535, not 'x'"),
        ("--port 70000", "from 0 to 65535"),
        ("--port", "expected one argument"),
        ("--watchdog-timeout nan", "must be a number"),
        ("--dtype int8", "one of auto, bfloat16"),
        ("a --model b", "Give one model"),
        ("--draft-model-idx 0 --speculative-algorithm ngram", "NEXTN, not NGRAM"),
        ("--speculative-draft-model-path a --speculative-algo NEXTN", "STANDALONE, not NEXTN"),
        ("--speculative-algorithm STANDALONE", "needs --speculative-draft-model-path"),
        ("--speculative-algorithm EAGLE", "one of NGRAM, STANDALONE, NEXTN"),
        ("--speculative-num-draft-tokens 3", "needs --speculative-algorithm"),
        ("--speculative-algorithm NGRAM --is-embedding", "makes no tokens"),
        ("--speculative-algorithm NGRAM --cuda-graph-max-bs 1", "no row for a draft"),
        ("--dry-run --warm-cache", "only one of"),
        ("--cuda-arch 90", "needs --warm-cache"),
        ("--warm-cache --cuda-arch 90 --device cpu", "cannot be used with --device cpu"),
        ("--warm-cache --cuda-arch 90 85", "one of 80, 86, 87, 89, 90, "),
        ("--model-loader-extra-config [1]", "a JSON object"),
        ('--model-loader-extra-config {"threads":1}', "unknown key 'threads'"),
        ('--rope-scaling {} --hf-overrides {"rope_parameters":{}}', "both set the RoPE scaling"),
        ("--load-format dummy --verify-checksums", "dummy has none"),
        ("--config /no/such.yaml", "Cannot read --config /no/such.yaml"),
    ],
)
def test_a_bad_command_line_is_explained(argv, message):
    with pytest.raises(UsageError) as refusal:
        parse(argv.split(), {})
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\ntp_sise: 2", "line 2: there is no key 'tp_sise'. Did you mean tp-size?"),
        ("tp: 1\ntp-size: 2", "line 2: tp-size is set a second time"),
        ("dry-run: maybe", "line 1: dry-run must be true or false"),
        ("device: tpu", "line 1: device must be one of"),
        ("port: [1]", "--port must be a whole number"),
        ("- port", "one setting a line"),
        ("a:\n\tb: 1", "not valid YAML"),
    ],
)
def test_a_bad_file_is_explained(config, content, message):
    with pytest.raises(UsageError) as refusal:
        parse(config(content), {})
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *((text, "is empty") for text in ("", "\ufeff\n", "# model: a", "---\n", "null", "{}")),
        ("model:", "is empty"),
        ("port: 1\nmodel:", "line 2: model has no value"),
        ("port: 1\nmodel: null", "line 2: model has no value"),
        ("port: 1\nmodels:\n#  a: b", "line 2: models has no value"),
        ("model: ''", "model must be text that is not empty"),
        ("models: {}", "takes NAME=PATH"),
        ("model: a\nrevision:", "line 2: revision has no value"),
        ("model: a\napi-key:", "line 2: api-key has no value"),
    ],
)
def test_a_file_that_was_not_filled_in_is_refused(config, content, message):
    with pytest.raises(UsageError, match=message):
        parse(config(content), {})


@pytest.mark.parametrize("argv", [[""], ["--model="], ["--models", ""], ["--config", ""]])
def test_an_empty_flag_does_not_select_the_default_model(argv):
    with pytest.raises(UsageError, match="not empty"):
        parse(argv, {})


@pytest.mark.parametrize("name", ["MODEL", "MODEL_PATH", "MODELS", "CONFIG"])
def test_an_empty_variable_does_not_select_the_default_model(name):
    variables = {f"LAUNCH_SERVER_{name}": ""}
    with pytest.raises(UsageError, match=f"LAUNCH_SERVER_{name} has no value"):
        parse([], variables)
    assert parse(["a"], variables) == Settings(model_path="a")


def test_another_source_may_fill_in_a_blank_key(config):
    file = config("port: 1\nmodel:\napi-key:\nrevision: null")
    settings = parse([*file, "a"], {"LAUNCH_SERVER_API_KEY": "k"})
    assert settings == Settings(model_path="a", port=1, api_key="k")


@pytest.mark.parametrize("key", ["", "\n"])
def test_an_empty_key_is_refused_and_does_not_open_the_api(key):
    with pytest.raises(UsageError, match="LAUNCH_SERVER_API_KEY must be text that is not empty"):
        parse([], {"LAUNCH_SERVER_API_KEY": key})


def test_each_setting_is_in_one_group_and_each_name_means_one_setting():
    assert [each.name for group in GROUPS.values() for each in members(group)] == list(options())
    assert set(Settings.__bases__) == set(GROUPS.values())
    assert ALIASES.keys() <= options().keys()
    assert [name for setting in options() for name in names_of(setting)] == list(spellings())


def test_keys_are_never_shown():
    settings = Settings(api_key="hunter2", admin_api_key="hunter3")
    assert "hunter" not in f"{settings!r} {masked(settings)}"


@pytest.mark.parametrize("key", ["--api-key", "--admin-api-key"])
def test_open_admin_routes_are_refused_together_with_a_key(key):
    assert parse(["--enable-admin-routes"], {}).enable_admin_routes
    with pytest.raises(UsageError, match=f"cannot be used with {key}"):
        parse(["--enable-admin-routes", key, "secret"], {})


def test_runai_streamer_asks_for_the_default_load_format():
    assert parse(["--load-format", "runai_streamer"], {}) == Settings()
