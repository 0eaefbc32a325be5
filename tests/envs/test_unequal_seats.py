"""Self-play in games whose seats differ in their spaces. The games raise at an illegal move."""

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.utils.wrappers import PadActionSpaceV1, PadObservationsV1

from sb3_ndqn import NDQN, envs
from sb3_ndqn.callbacks import SelfPlay
from tests.games import Game

ACTIONS = {"a": spaces.Discrete(2, start=1), "b": spaces.Discrete(4)}
MASKS = {"a": np.int8([0, 1]), "b": np.int8([1, 0, 0, 1])}
SIZES = {"a": 1, "b": 3}


class Unequal(Game):
    def __init__(self, in_observation):
        super().__init__()
        self.in_observation = in_observation

    def action_space(self, agent):
        return ACTIONS[agent]

    def observation_space(self, agent):
        box, flags = spaces.Box(1, 2, (SIZES[agent],)), spaces.MultiBinary(len(MASKS[agent]))
        return spaces.Dict(observation=box, action_mask=flags) if self.in_observation else box

    def observe(self, agent):
        ones = np.ones(SIZES[agent], np.float32)
        return {"observation": ones, "action_mask": MASKS[agent]} if self.in_observation else ones

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.infos = {agent: {} if self.in_observation else {"action_mask": MASKS[agent]} for agent in self.agents}

    def step(self, action):
        self.played.append((self.agent_selection, int(action)))
        self.terminations = dict.fromkeys(self.agents, len(self.played) % 4 == 0)
        self.agent_selection = "b" if self.agent_selection == "a" else "a"


@pytest.mark.parametrize(
    ("in_observation", "pad"),
    [
        (False, lambda game: PadObservationsV1(PadActionSpaceV1(game))),
        (False, lambda game: envs.pad_seats(game)),
        (True, lambda game: envs.pad_seats(game)),
    ],
    ids=["PettingZoo's", "infos", "observation"],
)
def test_both_seats_make_all_their_legal_moves_and_no_other(in_observation, pad):
    game = Unequal(in_observation)
    options = {"learning_starts": 30, "backend": "torch", "policy_kwargs": {"net_arch": []}, "seed": 0}
    NDQN("auto", envs.SelfPlayEnv(pad(game)), **options).learn(40, SelfPlay())
    assert set(game.played) == {("a", 2), ("b", 0), ("b", 3)}


def test_a_padded_game_shows_zeros_in_what_a_seat_lacks():
    game = envs.pad_seats(Unequal(in_observation=True))
    game.reset()
    np.testing.assert_equal(game.observe("a"), {"observation": [1, 0, 0], "action_mask": [0, 0, 1, 0]})
    assert all(game.observe(player) in game.observation_space("a") for player in "ab")


def test_a_mask_for_two_parts_of_two_choices_is_read_once():
    class TwoByTwo(Unequal):
        def action_space(self, agent):
            return spaces.MultiDiscrete([2, 2])

        def observation_space(self, agent):
            return spaces.Box(1, 2, (1,))

        def observe(self, agent):
            return np.ones(1, np.float32)

        def reset(self, seed=None, options=None):
            super().reset(seed)
            self.infos = {agent: {"action_mask": [0, 1, 1, 0]} for agent in self.agents}

        def step(self, action):
            super().step(2 * action[0] + action[1])

    game = TwoByTwo(in_observation=False)
    NDQN("auto", envs.SelfPlayEnv(game), backend="torch", seed=0).learn(8, SelfPlay())
    assert {action for _, action in game.played} == {2}
