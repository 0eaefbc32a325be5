import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import SnapshotCallback
from sb3_ndqn.learning import autoscale
from sb3_ndqn.networks.cell_codes import CellCodes, is_grid
from sb3_ndqn.networks.scales import InputScale, Units, ValueScale
from sb3_ndqn.spaces.observations import by_key
from tests.callbacks.test_snapshots import SavingEnv, interrupt
from tests.helpers import MIXED, VECTOR, NoiseEnv, ScriptedEnv, small_model, weights

pytestmark = pytest.mark.filterwarnings("error:This resume is not exact")


@pytest.fixture(autouse=True)
def frequent_small_fits(monkeypatch):
    for name, value in {"UPDATES_PER_FIT": 3, "_FIRST_ROWS": 32, "_ROWS": 16}.items():
        monkeypatch.setattr(autoscale, name, value)


def in_units(factor):
    space = spaces.Box(-np.inf, np.inf, (3,))
    env = gym.wrappers.TransformObservation(NoiseEnv(), lambda obs: obs * np.float32(factor), space)
    return gym.wrappers.TransformReward(env, lambda reward: reward * factor)


@pytest.mark.parametrize("options", [{"backend": "native"}, {"backend": "torch", "head": "qr", "munchausen": True}])
def test_units_change_the_q_values_by_their_factor_and_nothing_else(options):
    obs, found = np.float32([0.5, -0.2, 0.1]), []
    for factor in (1, 1024, 1 / 1024):  # powers of 2 round alike
        epsilon = {12: 1, 13: 0.1}  # until the first fit, the network sees raw inputs
        model = small_model(env=in_units(factor), autoscale=True, epsilon=epsilon, learning_rate=0.01, **options).learn(
            60
        )
        found.append((model.q_values(obs * np.float32(factor)) / factor, model.env.envs[0].unwrapped.actions))
        assert model.training_run.metrics.last["train/mean_max_q"] / factor == pytest.approx(found[0][0].max(), rel=0.5)
    for q_values, actions in found[1:]:
        assert q_values == pytest.approx(found[0][0], rel=1e-5) and actions == found[0][1]


def test_values_come_out_in_the_envs_units():
    env = ScriptedEnv([2e6, (3e6, 1000.0, False, False), (4e6, 4000.0, True, False)])
    options = {"gamma": 0.5, "train_freq": 1, "learning_rate": 0.003, "loss": "mse", "exploration_final_eps": 1}
    model = small_model(env=env, autoscale=True, **options).learn(300)
    assert model.q_values(np.float32([[2e6], [3e6]])) == pytest.approx(np.array([[3000] * 2, [4000] * 2]), rel=0.02)


def test_scaled_rewards_give_the_scaled_target():
    units = Units(mean=10, deviation=4)
    # An output of 2 is a value of 18, so the target is 3 + 0.5 * 18 = 12, which is an output of 0.5.
    assert (units.values(2.0), units.rewards(3.0, 0.5) + 0.5 * 2) == (18, 0.5)
    assert units.rewards(3.0, 0.0) == -1.75


@pytest.mark.parametrize("options", [{}, {"dueling": False, "noisy": True}, {"head": "iqn", "ensemble": 2}])
def test_new_units_keep_the_q_values(options):
    model, obs = small_model(autoscale=True, **options), np.float32([0.5, -0.2, 0.1])
    before = model.q_values(obs)
    model.q_net.convert_outputs(Units(), Units(5, 3))
    model.q_net.value_scale.moments[:] = th.tensor([5, 3])
    assert model.q_values(obs) == pytest.approx(before, abs=1e-5)


def test_values_wait_for_a_reward_and_then_start_at_its_steady_worth():
    scale = ValueScale()
    scale.start(np.zeros(2), np.full(2, 0.5), (0, 0))
    assert not scale.is_fitted
    scale.start(np.array([0.0, 6.0]), np.full(2, 0.5), (0, 6))
    assert scale.units == pytest.approx((6, np.hypot(3, 0.3)))


def test_inputs_are_scaled_and_cut_off():
    scale = InputScale({"flags": spaces.MultiBinary(2), "numbers": VECTOR}, ["numbers"])
    scale.fit({"numbers": np.float32([[0, 50, 0], [4, 50, 0]])})
    assert scale(th.tensor([[6.0, 100, 0.5], [-1e9, 50, 0]]), "numbers").tolist() == [[2, 1, 0.5], [-10, 0, 0]]


@pytest.mark.parametrize(("torso", "scaled"), [({"kind": "nature", "convs": [[1, 1, 1]]}, [-1, 1]), ("mlp", [0, 0])])
def test_a_map_is_scaled_by_channel_only_for_convolutions(torso, scaled):
    inputs, maps = small_model(spaces.Box(0, 9, (1, 1, 2)), autoscale=True, torso=torso).q_net.inputs, [[[[1.0, 5]]]]
    inputs.scale.fit(by_key(np.float32(maps)))
    assert inputs(th.tensor(maps)).flatten().tolist() == scaled


def test_c51_keeps_a_range_that_it_was_given():
    model = small_model(autoscale=True, head={"kind": "c51", "v_max": 10}).learn(30)
    assert model.q_net.units == (0, 1) and model.q_net.inputs.scale.rows_seen > 0


@pytest.mark.parametrize(
    ("space", "options"), [(VECTOR, {"parallel": True, "torso": "mlp"}), (MIXED, {"prioritized": True})]
)
def test_the_statistics_are_resumed_and_saved_with_the_weights(space, options, tmp_path):
    def build():
        return small_model(space, env=make_vec_env(lambda: SavingEnv(space), 2), autoscale=True, **options)

    whole = build().learn(80)
    interrupt(build(), tmp_path, 80, 38)
    assert th.equal(weights(build().learn(80, SnapshotCallback(tmp_path, resume=True))), weights(whole))
    whole.save(tmp_path / "model")
    whole.save_weights(tmp_path / "weights")
    (fresh := build()).load_weights(tmp_path / "weights")
    obs = whole.env.reset()
    for loaded in (NDQN.load(tmp_path / "model"), fresh):
        assert np.array_equal(loaded.q_values(obs), whole.q_values(obs))


@pytest.mark.parametrize(
    ("low", "high", "cells", "flags"),
    [
        (-1, 1, [-1, 0, 1], [[0, 0], [1, 0], [0, 1]]),
        (0, 1, [0, 1, 1], [[0], [1], [1]]),
        (0, 255, [0, 2, 64], [[0] * 16, [0, 0, 1] + [0] * 13, [0.5] + [0] * 15]),
    ],
)
def test_a_cell_has_a_flag_for_each_code(low, high, cells, flags):
    codes, grid = CellCodes(spaces.Box(low, high, (1, 3), np.int16)), np.int16([[cells]])
    assert codes(th.from_numpy(grid)).tolist() == codes.in_numpy(grid).tolist() == [np.ravel(flags).tolist()]


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), True),
        (spaces.Box(0, 255, (7, 7, 48), np.uint8), True),
        (spaces.Box(0, 255, (4, 7, 7, 3), np.uint8), True),
        (spaces.Box(0, 3, (5, 5), int), True),
        (spaces.Box(0, 255, (36, 36, 1), np.uint8), False),
        (spaces.Box(0, 2048, (4, 4), int), False),
        (spaces.Box(0, 3, (5,), int), False),
        (spaces.Box(0, 3, (5, 5)), False),
    ],
)
def test_what_counts_as_a_grid(space, expected):
    assert is_grid(space) == expected
