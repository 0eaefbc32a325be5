"""Actions of many parts, and of real numbers."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.acting.epsilon import epsilon_greedy
from sb3_ndqn.callbacks import EpisodeLog
from sb3_ndqn.config.options import DEFAULT
from sb3_ndqn.learning.objective import Objective, Passes
from sb3_ndqn.spaces.actions import actions_for
from sb3_ndqn.transition import Sample
from tests.helpers import VECTOR, small_model

UNEVEN = spaces.MultiDiscrete([2, 3])
MIXED_ACTIONS = spaces.Dict(gear=spaces.Discrete(3, start=-1), pedals=spaces.Box(0, np.float32([1, 4])))
SPACES = [UNEVEN, spaces.MultiBinary(40), spaces.Box(-0.3, 0.7, (2, 2)), MIXED_ACTIONS]


class Strict(gym.Env):
    """Refuses any action outside its space. With a `mask`, which has a flag for each choice, also illegal ones."""

    observation_space = VECTOR

    def __init__(self, action_space, mask=None):
        self.action_space, self.mask = action_space, mask
        if mask is not None:
            self.action_masks = lambda: np.array(mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.mask is None or (self.mask[action[0]] and self.mask[2 + action[1]])
        self.steps += 1
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), 1.0, self.steps == 7, False, {}


class Copying(gym.Env):
    """Pays for each of 12 switches that is set as its signal says."""

    observation_space = action_space = spaces.MultiBinary(12)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signals = self.np_random.integers(2, size=12).astype(np.int8)
        return self.signals, {}

    def step(self, action):
        return self.signals, float((action == self.signals).sum()), True, False, {}


def test_a_box_is_cut_into_bins_that_include_its_bounds():
    actions = actions_for(spaces.Box(np.float32([-2, 5]), np.float32([2, 5])), bins=5)
    assert actions.decode(np.arange(actions.count)).tolist() == [[-2, 5], [-1, 5], [0, 5], [1, 5], [2, 5]]
    assert actions.encode([[0.4, 5], [0.6, 5], [9, 5]]).tolist() == [2, 3, 4]
    assert [actions.index_of([each, 5]) for each in (-1.2, 2.1)] == [1, None]


@pytest.mark.parametrize(("high", "expected"), [(2, [0, 1, 2]), (100, [0, 33, 67, 100])])
def test_a_box_of_whole_numbers_has_whole_bins(high, expected):
    actions = actions_for(spaces.Box(0, high, (1,), np.int32), bins=4)
    assert actions.decode(np.arange(actions.count)).ravel().tolist() == expected


def test_only_more_than_4096_combinations_get_branches_unasked():
    assert [actions_for(spaces.MultiBinary(parts)).count for parts in (12, 13)] == [4096, 26]
    assert actions_for(spaces.Discrete(5), branches=True).flat == spaces.Discrete(5)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (spaces.MultiBinary(257), {}, "1 to 256 parts"),
        (spaces.MultiBinary(10**9), {}, "1 to 256 parts"),
        (spaces.MultiDiscrete([5000, 2]), {}, "up to 4,096 choices"),
        (spaces.MultiBinary(13), {"branches": False}, "Set branches=True"),
        (spaces.Box(-np.inf, 1, (1,)), {}, "no bounds"),
        (UNEVEN, {"branches": True, "head": "c51"}, "needs a value for each combination"),
        (UNEVEN, {"branches": True, "bonus": "e_values"}, "needs a value for each combination"),
        (UNEVEN, {"branches": "yes please"}, "True, False or 'auto'"),
    ],
)
def test_what_cannot_be_learnt_is_refused(space, options, message):
    with pytest.raises(ValueError, match=message):
        small_model(env=Strict(space), **options)


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_branches_train_load_and_predict(space, backend, tmp_path):
    model = small_model(env=make_vec_env(lambda: Strict(space), 2), branches=True, backend=backend, bins=3)
    model.learn(40).save(tmp_path / "model")
    loaded = NDQN.load(tmp_path / "model", Strict(space))
    obs = np.random.default_rng(0).uniform(-1, 1, (5, 3))
    assert np.array_equal(loaded.q_values(obs), model.q_values(obs))
    assert space.contains(loaded.learn(20).predict(obs[0])[0])
    assert all(map(space.contains, loaded.predict(obs, deterministic=True)[0]))


@pytest.mark.parametrize(
    "options",
    [
        {"head": "qr"},
        {"head": "iqn"},
        {"ensemble": 3},
        {"recurrent": True},
        {"prioritized": True, "noisy": True},
        {"exploration_repeat": 5, "munchausen": True, "conservative": 1.0, "autoscale": True, "dueling": False},
    ],
    ids=str,
)
def test_masks_by_part_are_obeyed_under_other_options(options):
    mask = [False, True, True, False, True]
    model = small_model(env=Strict(UNEVEN, mask), branches=True, backend="torch", **options).learn(30)
    for deterministic in (True, False):
        action, _ = model.predict(np.zeros((9, 3)), deterministic=deterministic, action_masks=[mask] * 9)
        assert (action[:, 0] == 1).all() and (action[:, 1] != 1).all()


@pytest.mark.parametrize("options", [{}, {"double": False, "ensemble": 2, "autoscale": True}, {"prioritized": True}])
def test_the_fused_step_agrees_with_torch(options):
    native, reference = (
        small_model(
            env=Strict(UNEVEN, [1, 1, 1, 0, 1]), branches=True, backend=backend, learning_rate=0.01, **options
        ).learn(40)
        for backend in ("native", "torch")
    )
    assert native.q_values(np.eye(3)) == pytest.approx(reference.q_values(np.eye(3)), abs=1e-3)
    assert native.training_run.metrics.last == pytest.approx(reference.training_run.metrics.last, abs=1e-3)


def test_a_mask_must_leave_each_part_a_choice():
    model = small_model(env=Strict(UNEVEN), branches=True)
    with pytest.raises(ValueError, match="allows no action"):
        model.predict(np.zeros(3), action_masks=[0, 0, 1, 1, 1])
    with pytest.raises(ValueError, match="set branches=False"):
        model.predict(np.zeros(3), action_masks=[1] * 6)


def test_each_part_explores_alone_and_evenly():
    actions, masks = actions_for(UNEVEN, branches=True), np.tile([True, True, True, False, True], (20_000, 1))
    greedy = np.zeros((20_000, 2), np.int64)
    chosen, explores = epsilon_greedy(lambda: greedy, 0.5, 20_000, actions, np.random.default_rng(0), masks)
    assert explores.all(axis=1).mean() == pytest.approx(0.25, abs=0.01)
    assert np.bincount(chosen[:, 1]) / 20_000 == pytest.approx([0.75, 0, 0.25], abs=0.01)


@pytest.mark.parametrize(
    ("conservative", "expected"), [(0, 1.0), (1, 1 + (np.log(np.e + np.e**3) - 3 + np.log(3)) / 2)]
)
def test_the_loss_by_hand(conservative, expected):
    """The action is worth (3 + 2) / 2. The best legal choices that follow are worth (4 + 1) / 2 to the target."""
    network = small_model(env=Strict(UNEVEN), branches=True, backend="torch").q_net
    objective = Objective(DEFAULT.changed(loss="mse", conservative=conservative), network)
    column, illegal = th.ones(1, 1), th.tensor([[False, False, False, False, True]])
    sample = Sample(None, th.tensor([[1, 0]]), None, 0 * column, 0.25 * column, 0.5 * column, next_illegal=illegal)
    target = Passes(None, lambda _: th.tensor([[4.0, 9, 7, 1, 8]]))
    online = Passes(lambda _: th.tensor([[1.0, 3, 2, 2, 2]]), lambda _: th.tensor([[1.0, 0, 0, 1, 5]]))
    losses = objective.losses(objective.lesson(sample, target, np.random.default_rng(0)), online)
    assert (losses.mean.item(), losses.best_values.item()) == pytest.approx((expected, 2.5))


def test_auto_learns_twelve_switches():
    model = NDQN("auto", Copying(), seed=0, gradient_steps=16, train_freq=32).learn(2000)
    signals = np.random.default_rng(0).integers(2, size=(100, 12))
    assert (model.branches, model.backend_in_use) == (True, "native")
    assert (model.predict(signals, deterministic=True)[0] == signals).mean() > 0.97


@pytest.mark.parametrize(("width", "expected"), [(None, True), (15, True), (125, "auto")])
def test_auto_keeps_the_combinations_that_a_mask_names(width, expected):
    env = Strict(spaces.MultiDiscrete([5, 5, 5]), None if width is None else [True] * width)
    assert NDQN("auto", env).branches == expected


def test_logs_the_own_loop_and_the_episode_log_speak_in_the_envs_numbers(tmp_path):
    space = spaces.Box(0, 6, (2,))
    model = NDQN.from_spaces(VECTOR, space, branches=True)
    assert space.contains(model.act(np.zeros(3)))
    model.observe(np.zeros(3), 0, True, False, action=[1.2, 5.9])
    log = {"observations": np.zeros((1, 3)), "next_observations": np.zeros((1, 3)), "actions": [[2.6, 0.0]]}
    model.add_data(log | {"rewards": [0], "terminations": [True], "truncations": [False]})
    assert model.replay_buffer.actions[:, 0].tolist() == [[1, 6], [3, 0]]

    small_model(env=Strict(UNEVEN, [0, 1, 0, 0, 1]), branches=True).learn(7, EpisodeLog(tmp_path / "games.csv"))
    row = SimpleNamespace(
        **dict(zip(*(line.split(",") for line in (tmp_path / "games.csv").read_text().split()), strict=True))
    )
    assert [getattr(row, f"action_{name}") for name in ("0=0", "0=1", "1=2")] == ["0", "7", "7"]


def test_weights_of_combinations_are_not_taken_for_branches(tmp_path):
    """Both networks have four outputs."""
    space = spaces.MultiBinary(2)
    model = small_model(env=Strict(space))
    model.save(tmp_path / "model")
    model.save_weights(tmp_path / "weights")
    with pytest.raises(ValueError, match="branches"):
        NDQN.load(tmp_path / "model", branches=True)
    with pytest.raises(ValueError, match="branches"):
        small_model(env=Strict(space), branches=True).load_weights(tmp_path / "weights")
