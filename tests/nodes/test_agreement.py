"""The flags of a group, and what its nodes must agree on."""

import os
import re
from dataclasses import replace

import pytest

from launcher import Engine, Settings
from launcher.checkpoint.prefetch import planned_ranges
from launcher.checkpoint.resolve import resolve
from launcher.cluster.agreement import describe_mismatch, describe_plan, sample_weights
from launcher.ipc.network import address_towards
from launcher.settings import nodes
from launcher.settings.fields import options
from launcher.tasks.progress import Progress
from launcher.wiring import checkpoint_options, shared_facts
from launcher.worker.nodes.collectives import point_nccl_at
from server.errors import UsageError
from tests.support.editing import described, edit_config, edit_tensors, shard, to_pickle
from tests.support.models import copy_checkpoint

GROUP = {"nnodes": 2, "tp_size": 2, "dist_init_addr": "10.0.0.1:29500"}


@pytest.mark.parametrize(
    ("given", "refusal"),
    [
        ({"node_rank": 2}, "--node-rank 2 must be below --nnodes"),
        ({"nnodes": 1, "node_rank": 1}, "--node-rank 1 must be below --nnodes"),
        ({"tp_size": 3}, r"--tp-size \(3\) must be a multiple of --nnodes \(2\)"),
        ({"tp_size": 1}, "counts the ranks of all nodes"),
        ({"dist_init_addr": None}, "--nnodes needs --dist-init-addr"),
        ({"warm_cache": True}, "--warm-cache cannot start several nodes"),
        *(
            ({"dist_init_addr": text}, "takes HOST:PORT")
            for text in ("a", ":1", "a:", "a:0", "a:65536", "::1:5", "[a]:5", "tcp://a:5", "a:²")
        ),
    ],
)
def test_bad_flags(given, refusal):
    with pytest.raises(UsageError, match=refusal):
        Settings(**GROUP | given)


@pytest.mark.parametrize(
    ("text", "host"), [("[fd00::1]:5", "fd00::1"), ("a-0.b:5", "a-0.b"), ("1.2.3.4:5", "1.2.3.4")]
)
def test_addresses(text, host):
    assert nodes.leader_address(Settings(**GROUP | {"dist_init_addr": text})) == (host, 5)


def test_an_engine_is_node_0():
    with pytest.raises(UsageError, match="Only node 0 takes requests"):
        Engine(**GROUP, node_rank=1)


@pytest.mark.parametrize("given", [{}, {"NCCL_SOCKET_IFNAME": "ib"}])
def test_nccl_is_told_the_interface_unless_the_user_has(given, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(given))
    point_nccl_at(address_towards("127.0.0.1"))
    assert os.environ == (given or {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_SOCKET_FAMILY": "AF_INET"})


def test_a_setting_counts_unless_it_is_known_not_to():
    assert options().keys() >= nodes._MAY_DIFFER
    ours = Settings(**GROUP, api_key="secret", lora_paths=["a=/x", "b=/y"])
    own = {"node_rank": 1, "model_path": "/m", "port": 1, "api_key": None, "base_gpu_id": 4}
    theirs = replace(ours, **own, lora_paths=["a=/z", "b=/w"])
    assert shared_facts(ours) == shared_facts(theirs)
    assert "secret" not in str(shared_facts(ours))
    changes = {"context_length": 64, "speculative_algorithm": "NGRAM", "lora_paths": ["b=/y"]}
    for name, value in changes.items():
        facts = map(shared_facts, (ours, replace(ours, **{name: value})))
        assert f"--{name.replace('_', '-')} is " in describe_mismatch("Node 1", *facts)


def test_models_must_have_the_same_names_in_the_same_order():
    ours, moved, swapped = (
        shared_facts(Settings(**GROUP, models=models))
        for models in (["a=/x", "b=/y"], ["a=/z", "b=/w"], ["b=/y", "a=/x"])
    )
    assert ours == moved
    assert "--models is b a there, and a b on node 0" in describe_mismatch("Node 1", ours, swapped)


def facts_of(folder, **settings):
    checkpoint = resolve(checkpoint_options(Settings(model_path=folder, tp_size=2, **settings)))
    weights = described(checkpoint).weights
    return describe_plan(weights) | sample_weights(weights, Progress())


@pytest.mark.parametrize("change", [lambda folder: None, shard, to_pickle])
def test_the_same_weights_are_the_same_however_they_are_kept(change, tiny_folder, tmp_path):
    change(copy := copy_checkpoint(tiny_folder, tmp_path / "copy"))
    assert facts_of(copy) == facts_of(tiny_folder)


def test_another_checkpoint_is_told_apart(tiny_folder, tmp_path):
    def refusal(folder, **settings):
        return describe_mismatch("Node 1", facts_of(tiny_folder), facts_of(folder, **settings))

    name = "model.layers.1.mlp.down_proj.weight"
    with edit_tensors(tuned := copy_checkpoint(tiny_folder, tmp_path / "tuned")) as tensors:
        tensors[name] += 1e-3
    assert re.match(rf"Node 1 does not match .* tensor {name} is [^;]*$", refusal(tuned))
    edit_config(edited := copy_checkpoint(tiny_folder, tmp_path / "edited"), rms_norm_eps=0.5)
    assert "eps is 0.5 there" in refusal(edited)
    assert "dtype is 'float16' there, and 'float32'" in refusal(tiny_folder, dtype="half")
    assert "weights is dummy there" in refusal(tiny_folder, load_format="dummy")


def test_so_is_another_draft_model(tiny_folder, tmp_path):
    with edit_tensors(tuned := copy_checkpoint(tiny_folder, tmp_path / "tuned")) as tensors:
        tensors["model.norm.weight"] += 1
    same = copy_checkpoint(tiny_folder, tmp_path / "same")
    ours, moved, other = (
        facts_of(tiny_folder, speculative_draft_model_path=each)
        for each in (tiny_folder, same, tuned)
    )
    assert ours == moved
    assert "node 0: the draft model's tensor model.norm.weight" in describe_mismatch(
        "Node 1", ours, other
    )


def test_a_node_prefetches_only_its_share(tiny_folder):
    plan = resolve(checkpoint_options(Settings(model_path=tiny_folder, tp_size=2))).weights.plan

    def offsets(ranges):
        return {offset for _, start, stop in ranges for offset in range(start, stop, 4)}

    first, second = (offsets(planned_ranges(plan, range(rank, rank + 1))) for rank in (0, 1))
    assert first | second == offsets(planned_ranges(plan))
    assert max(len(first), len(second)) < 0.7 * len(first | second)
