"""Makes one node's part of a cluster. Only --nnodes imports this, and with it the rest."""

from launcher.cluster.follower import Follower
from launcher.cluster.interface import Cluster, Facts
from launcher.cluster.leader import Leader
from launcher.cluster.ranks import MultiNodeRankGroup
from launcher.ipc.messages import RankConfig
from launcher.ipc.rank_group import RankGroup
from launcher.ipc.spawn import ServerResources


def make_node(
    resources: ServerResources, config: RankConfig, facts: Facts
) -> tuple[RankGroup, Cluster]:
    assert config.node is not None and resources.link is not None
    group = MultiNodeRankGroup(resources.ranks, resources.spawned_at, config)
    role = Follower if config.node.rank else Leader
    return group, role(config.node, group, resources.link, facts)
