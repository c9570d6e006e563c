import pytest

from examples.grpo import train


@pytest.mark.exhaustive
def test_the_reward_rises_and_the_engine_follows_the_trainer():
    rewards, gaps = zip(*train(4), strict=True)
    assert rewards[-1] > rewards[0] + 0.3, rewards
    assert max(gaps) < 1e-3, gaps
