import pytest
import torch

from rlsys import objectives as o

GROUP_ADVANTAGES = [o.group_normalized, o.group_centered, o.leave_one_out, o.group_balanced]


def rewards(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("advantage", GROUP_ADVANTAGES)
@pytest.mark.parametrize("size", [1, 3, 7, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_rewards_give_exactly_zero(advantage, size, dtype):
    assert advantage(torch.full((size,), 0.35, dtype=dtype)).tolist() == [0] * size


@pytest.mark.parametrize("advantage", GROUP_ADVANTAGES)
def test_a_nan_is_refused(advantage):
    with pytest.raises(ValueError, match="finite"):
        advantage(rewards(1, float("nan")))


def test_a_near_tie_is_not_blown_up():
    result = o.group_normalized(rewards(*[0.35] * 7, 0.36))
    assert result.tolist() == pytest.approx([-0.35345] * 7 + [2.47417], abs=1e-4)
    assert o.group_normalized(rewards(0, 1e-6)).tolist() == [0, 0]


def test_balancing_drops_a_random_surplus_of_the_losers():
    patterns = set()
    for seed in range(20):
        result = o.group_balanced(rewards(1, 1, 0, 0, 0, 0, 0), torch.Generator().manual_seed(seed)).tolist()
        assert result[:2] == [0.5, 0.5] and sorted(result[2:]) == [-0.5, -0.5, 0, 0, 0]
        patterns.add(tuple(result))
    assert len(patterns) > 5


@pytest.mark.parametrize("group", [(1, 1, 1, 0), (1, 0, 1, 0), (0.1, 0.2, 0.3), (0.2, 0.1, 0.2, 0.3, 0.2)])
def test_balancing_leaves_other_groups_alone(group):
    torch.testing.assert_close(o.group_balanced(rewards(*group)), o.group_centered(rewards(*group)))


def test_gae_carries_a_last_reward_back_to_the_first_step():
    assert o.gae(rewards(*[0] * 255, 1), torch.zeros(256), gae_lambda=1)[0].tolist() == [1] * 256


def test_gae_by_hand():
    advantages, returns = o.gae(rewards(0, 0, 1), rewards(0.5, 0.2, 0.4), gamma=0.9, gae_lambda=0.5)
    assert advantages.tolist() == pytest.approx([-0.32 + 0.45 * 0.43, 0.16 + 0.45 * 0.6, 0.6])
    assert returns.tolist() == pytest.approx([0.3735, 0.63, 1.0])
    assert [len(part) for part in o.gae(rewards(), rewards())] == [0, 0]
