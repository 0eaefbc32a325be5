"""Games that a model plays from both seats, and teams whose agents share it."""

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ndqn import NDQN
from sb3_ndqn.envs import BothSeatsEnv, TeamVecEnv
from sb3_ndqn.replay.returns import discounted_returns
from tests.games import Shifts
from tests.helpers import QUICK


class Nim(pettingzoo.AECEnv):
    """Take one or two of a heap of 10, and win by taking the last. Leaving a multiple of 3 wins."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("first", "second")

    def __init__(self, is_random=False):
        self.is_random = is_random

    def observation_space(self, agent):
        return spaces.Discrete(11)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.heap = int(np.random.default_rng(seed).integers(5, 11)) if self.is_random else 10
        self.rewards, self.infos = dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))

    def observe(self, agent):
        return self.heap

    def step(self, action):
        mover = self.agent_selection
        self.agent_selection = self.agents[mover == "first"]
        self.heap = max(self.heap - 1 - action, 0)
        if not self.heap:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)


def test_a_return_changes_sign_whenever_the_turn_passes():
    rewards, passes = np.float32([[1, 2, 4]] * 3), np.array([[True, True, True], [False, True, False], [True] * 3])
    returns, discounts = discounted_returns(rewards, np.array([3, 3, 2]), 0.5, passes)
    assert (returns.tolist(), discounts.tolist()) == ([1 - 1 + 1, 1 + 1 - 1, 1 - 1], [-0.125, -0.125, 0.25])


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_move_is_worth_its_reward_less_the_best_answer(backend):
    model = NDQN("auto", Nim(), seed=0, gamma=0.9, backend=backend, batch_size=32, target_update_interval=32)
    q_values = model.learn(1200).q_values(np.arange(1, 6))
    expected = [[1, 1], [-0.9, 1], [-0.9, -0.9], [0.81, -0.9], [-0.729, 0.81]]
    assert q_values == pytest.approx(np.array(expected), abs=0.1)


@pytest.mark.parametrize(("game", "torso"), [("connect_four", "board"), ("tictactoe", "mlp")])
def test_auto_gives_convolutions_to_a_board_with_room_for_patterns(game, torso):
    assert NDQN("auto", pettingzoo.make("aec", f"classic/{game}-v3")).torso["kind"] == torso


def test_a_saved_replay_keeps_whose_turn_follows(tmp_path):
    NDQN("MlpPolicy", BothSeatsEnv(Nim()), n_steps=1, **QUICK).learn(20).save_replay_buffer(tmp_path / "replay")
    model = NDQN("MlpPolicy", BothSeatsEnv(Nim()), n_steps=1, **QUICK)
    model.load_replay_buffer(tmp_path / "replay")
    assert model.replay_buffer.sample(8).discounts.ravel().tolist() == pytest.approx([-0.99] * 8)


def test_what_would_mix_up_the_seats_is_refused():
    with pytest.raises(ValueError, match="has chance in it"):
        NDQN("auto", Nim(is_random=True))
    with pytest.raises(ValueError, match="recurrent cannot follow"):
        NDQN("auto", BothSeatsEnv(Nim(is_random=True)), recurrent=True)
    with pytest.raises(ValueError, match="whose turn follows"):
        NDQN("auto", Nim()).add_data({})


def test_every_stored_step_is_one_that_an_agent_took():
    buffer = NDQN("MlpPolicy", Shifts(), **QUICK).learn(60).replay_buffer
    (agents, times), (next_agents, next_times) = (
        np.moveaxis(each, 2, 0) for each in (buffer.observations, buffer.next_observations)
    )
    assert np.array_equal(agents, next_agents) and np.array_equal(times + 1, next_times)
    assert np.array_equal(buffer.rewards, 10 * agents + buffer.actions[..., 0])
    assert np.array_equal(buffer.dones * (1 - buffer.timeouts), (agents == 1) & (times == 1))
    seen = set(zip(agents.ravel().tolist(), times.ravel().tolist(), strict=True))
    assert seen == {(0, time) for time in range(5)} | {(1, 0), (1, 1), (2, 3), (2, 4)}


def test_a_teams_score_is_the_mean_of_its_agents_returns():
    class Three:
        def predict(self, obs, **_):
            return np.full(len(obs), 3), None

    scores, lengths = evaluate_policy(Three(), TeamVecEnv(Shifts()), 3, return_episode_rewards=True)
    assert (scores, lengths) == ([pytest.approx((5 * 3 + 2 * 13 + 2 * 23) / 3)] * 3, [5] * 3)


def test_unlike_agents_are_refused():
    game = Shifts()
    game.action_space = lambda agent: spaces.Discrete(4 + (agent == "c"))
    with pytest.raises(ValueError, match="action spaces of 'a' and 'c' differ"):
        NDQN("auto", game)
