import pytest

from launcher.settings.fields import each_model
from launcher.settings.parse import parse
from launcher.wiring import checkpoint_options
from server.errors import UsageError


def lora_of(*words):
    return [checkpoint_options(each).lora for each in each_model(parse(list(words), {}))]


def test_vllms_line():
    as_json = '{"name": "b", "path": "/y", "base_model_name": "m"}'
    flags = "--enable-lora", "--max-loras", "4", "--max-lora-rank", "64", "--max-cpu-loras", "9"
    (lora,) = lora_of("serve", "m", *flags, "--lora-modules", "a=/x=1", as_json)
    assert (lora.paths, lora.slots, lora.max_rank) == ({"a": "/x=1", "b": "/y"}, 4, 64)


def test_sglangs_line():
    as_json = '{"lora_name": "b", "lora_path": "/y", "pinned": false}'
    flags = "--lora-target-modules", "gate_up_proj", "o_proj", "--lora-backend", "csgmv"
    (lora,) = lora_of("--lora-paths", "owner/a", as_json, *flags)
    assert lora.paths == {"owner/a": "owner/a", "b": "/y"}
    assert (lora.slots, lora.kinds) == (None, ("gate_proj", "up_proj", "o_proj"))


def test_each_of_several_models_gets_its_own():
    several = lora_of("--models", "a=/a", "b=/b", "c=/c", "--lora-paths", "x=/1", "b:x=s3://b/2")
    assert [lora.paths for lora in several] == [{"x": "/1"}, {"x": "s3://b/2"}, {}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--max-lora-rank 8", "--max-lora-rank needs --lora-paths"),
        ("--lora-paths a=/x a=/y", "two adapters named 'a'"),
        ("--lora-paths a=", "takes NAME=PATH"),
        ("--lora-paths {oops", "takes NAME=PATH"),
        ("--lora-paths m=/x", "the model's name"),
        ("--lora-paths default=/x", "the model's name"),
        ("--lora-paths n:a=/x", "no model is named 'n'"),
        ("--lora-paths a=/x b=/y --max-loaded-loras 1", "more adapters than"),
        ('--lora-paths {"name":"a","path":"/x","pinned":true}', "cannot pin"),
    ],
)
def test_refusals(line, cause):
    with pytest.raises(UsageError, match=cause):
        lora_of("m", *line.split())
