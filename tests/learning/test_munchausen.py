import math

import pytest
import torch as th
from torch import tensor

from sb3_ndqn.learning.targets import munchausen_bonus, soft_backup
from tests.learning.test_learner import first_update

LOG_3 = math.log(3)  # at tau 1, Q-values of [0, log 3] give the policy [1/4, 3/4]


def test_the_bonus_is_the_scaled_and_clipped_log_policy():
    bonus = munchausen_bonus(tensor([[0, LOG_3]] * 2), tensor([[0], [1]]), tau=1, alpha=0.9, clip=-1)
    assert bonus.tolist() == pytest.approx([-0.9, 0.9 * math.log(0.75)])


def test_the_soft_backup_averages_each_quantile_over_the_policy():
    backup, entropy = soft_backup(tensor([[0, LOG_3]]), tensor([[[4.0, 8], [0, 4]]]), tau=1)
    assert backup[0].tolist() == pytest.approx([7, 3])
    assert entropy.item() == pytest.approx(math.log(4) - 0.75 * LOG_3)


def test_large_values_at_a_small_temperature_stay_finite():
    values = tensor([[-1e6, 1e6], [1e6, 1e6]])
    backup, entropy = soft_backup(values, values, tau=0.03)
    assert (backup.tolist(), entropy.tolist()) == (pytest.approx([1e6, 1e6]), pytest.approx([0, 0.03 * math.log(2)]))
    bonus = munchausen_bonus(values, th.zeros(2, 1, dtype=th.long), tau=0.03, alpha=0.9, clip=-1)
    assert bonus.tolist() == pytest.approx([-0.9, -0.9 * 0.03 * math.log(2)])


@pytest.mark.parametrize(
    ("double", "terminated", "soft_value"),
    [(False, False, math.log(4)), (True, False, LOG_3 / 2 + math.log(2)), (False, True, 0)],
)
def test_the_whole_target(double, terminated, soft_value):
    settings = {"munchausen": {"tau": 1, "alpha": 0.5, "clip": -2}, "double": double}
    log = first_update([0, (0, 3, terminated, False)], [0.0, 0.0], [0.0, LOG_3], **settings)
    assert log["train/td_error"] == pytest.approx(3 + 0.5 * math.log(0.25) + 0.5 * soft_value)
