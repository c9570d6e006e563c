"""--json-model-override-args, --hf-overrides and --rope-scaling."""

import json

import pytest

from launcher.settings.fields import config_overrides
from launcher.settings.parse import parse
from server.errors import LaunchError
from tests.support.editing import edit_config
from tests.support.models import save_model, tiny_model
from tests.support.reference import LONG_PROMPT, assert_folder_matches

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
THETA = {"rope_theta": 1e6}
SAVED = {
    "rope_parameters": {"rope_parameters": THETA | {"rope_type": "default"}},
    "rope_theta": THETA | {"rope_scaling": None},
    "other scaling": THETA | {"rope_scaling": {"type": "linear", "factor": 2.0}},
}


@pytest.fixture(scope="module")
def with_yarn():
    return tiny_model("qwen3", rope_parameters=YARN | THETA, max_position_embeddings=1024)


def save(model, folder, saved):
    keys = SAVED[saved] | {"max_position_embeddings": 320}
    edit_config(save_model(model, folder), ["rope_parameters"], **keys)
    return folder


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--rope-scaling", YARN),
        ("--json-model-override-args", {"rope_scaling": YARN}),
        ("--hf-overrides", {"rope_parameters": YARN}),
    ],
)
def test_yarn_gives_transformers_logits(with_yarn, tmp_path, caplog, saved, flag, value):
    overrides = config_overrides(parse([flag, json.dumps(value)], {}))
    save(with_yarn, tmp_path, saved)
    caplog.clear()
    assert_folder_matches(
        tmp_path, with_yarn, LONG_PROMPT, json_model_override_args=overrides, context_length=1024
    )
    assert not caplog.messages


@pytest.mark.parametrize("saved", SAVED)
def test_a_theta_wins_wherever_the_file_has_its_own(with_yarn, tmp_path, resolve, saved):
    before = resolve(save(with_yarn, tmp_path, saved)).config.rope
    after = resolve(tmp_path, json_model_override_args={"rope_theta": 5e5}).config.rope
    assert (after.kind, after.factor, after.theta) == (before.kind, before.factor, 5e5)


def test_null_turns_the_scaling_off(with_yarn, tmp_path, resolve):
    overrides = {"rope_scaling": None}
    rope = resolve(save_model(with_yarn, tmp_path), json_model_override_args=overrides).config.rope
    assert (rope.kind, rope.theta) == ("default", 1e6)


def test_an_end_token_reaches_the_tokenizer(folder, resolve):
    snapshot = resolve(folder, json_model_override_args={"eos_token_id": [5]})
    assert snapshot.load_tokenizer().end_token_ids == {5, 257}


def test_an_override_that_changes_nothing_is_named(folder, resolve, caplog):
    overrides = {"rope_scalling": YARN, "max_position_embeddings": 99}
    assert resolve(folder, json_model_override_args=overrides).config.max_positions == 99
    (warning,) = caplog.messages
    assert "rope_scalling changes nothing" in warning


@pytest.mark.parametrize("overrides", [{"rope_scaling": "yarn"}, {"rope_scaling": {"type": "x"}}])
def test_a_bad_override_is_blamed_with_the_file(folder, resolve, overrides):
    with pytest.raises(LaunchError, match="With rope_scaling overridden by flag"):
        resolve(folder, json_model_override_args=overrides)
