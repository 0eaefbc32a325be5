import numpy as np
import pytest
from gymnasium import spaces

from sb3_ndqn import NDQN

STATES, ACTIONS = spaces.Discrete(2), spaces.Discrete(2)
LOOPS = {
    "observations": [0, 0, 1, 1] * 2,
    "actions": [0, 1] * 4,
    "rewards": [1.0] * 8,
    "next_observations": [0, 0, 1, 1] * 2,
    "terminations": [False] * 8,
    "truncations": [True] * 8,
    "action_masks": np.ones((8, 2), bool),
    "next_action_masks": [[False, False]] * 2 + [[True, True]] * 2 + [[False, False]] * 2 + [[True, True]] * 2,
}


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "torch"},
        {"backend": "native"},
        {"backend": "torch", "munchausen": {"tau": 0.001}},
        {"backend": "native", "munchausen": {"tau": 0.001}},
        {"backend": "torch", "recurrent": {"size": 8, "length": 2, "burn_in": 0}},
    ],
    ids=str,
)
def test_a_step_to_an_unknown_mask_is_worth_its_reward_alone(options):
    """Each state leads to itself for a reward of 1. Only in state 1 is the next mask known, so it is worth 2."""
    settings = {"gamma": 0.5, "n_steps": 3, "learning_rate": 0.03, "target_update_interval": 10, "conservative": 0}
    model = NDQN.from_spaces(
        STATES, ACTIONS, policy="MlpPolicy", policy_kwargs={"net_arch": [8]}, seed=0, **settings, **options
    )
    model.add_data(LOOPS).learn_offline(120)
    assert model.q_values(np.arange(2)) == pytest.approx(np.array([[1, 1], [2, 2]]), abs=0.15)
