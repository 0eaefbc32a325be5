import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import SnapshotCallback
from sb3_ndqn.run import auto
from sb3_ndqn.run.problem import Problem
from tests.callbacks.test_snapshots import SavingEnv, interrupt
from tests.helpers import IMAGE, MIXED, VECTOR, NoiseEnv, ScriptedEnv, small_model, weights
from tests.learning.test_logged_losses import show

GRID = spaces.Box(0, 255, (7, 7, 3), np.uint8)
FEW = {"learning_starts": 8, "batch_size": 4, "train_freq": 4, "seed": 0}


def planned(model, budget, **arguments):
    """It stops after one step."""
    return model.learn(budget, ConvertCallback(lambda *_: False), **arguments)


@pytest.mark.parametrize(
    ("space", "policy", "backend"),
    [
        (VECTOR, "NDQNPolicy", "native"),
        (spaces.Discrete(9), "NDQNPolicy", "native"),
        (spaces.Dict(grid=GRID, vector=VECTOR, choice=spaces.Discrete(3)), "MultiInputPolicy", "native"),
        (IMAGE, "CnnPolicy", "native"),
        (MIXED, "MultiInputPolicy", "torch"),
        (spaces.Dict(image=spaces.Box(0, 255, (30, 40, 1), np.uint8)), "MultiInputPolicy", "torch"),
    ],
)
def test_it_trains_on_any_space_and_says_what_it_chose(space, policy, backend, capsys):
    model = NDQN("auto", NoiseEnv(space), **FEW).learn(16)
    assert (type(model.policy).__name__, model.backend_in_use, model._n_updates) == (policy, backend, 2)
    printed = capsys.readouterr().out
    assert "autoscale: True" in printed and f"gamma: {model.gamma}" in printed and "batch_size" not in printed
    obs = space.sample()
    assert model.predict(obs, deterministic=True)[0] == model.q_values(obs).argmax()


@pytest.mark.parametrize("frames", [1, 4])
def test_a_grids_codes_are_flags_whichever_way_its_axes_are_read(frames):
    model = NDQN("auto", VecFrameStack(make_vec_env(lambda: NoiseEnv(GRID)), frames))
    cells = np.zeros((1, *model.observation_space.shape), np.uint8)
    cells.flat[-1] = 5
    inputs = model.q_net.inputs(th.from_numpy(cells))[0]
    assert (len(inputs), inputs.sum(), inputs[-16:].argmax()) == (147 * frames * 16, 1, 5)


def test_what_is_given_stands_even_if_it_is_the_default():
    class Subclass(NDQN):
        def __init__(self, env):
            super().__init__("auto", env, 1e-4, gamma=0.99, autoscale=False, exploration_fraction=0.1, head="c51")

    model = planned(Subclass(NoiseEnv()), 1000)
    assert (model.learning_rate, model.gamma, model.autoscale, model.epsilon) == (1e-4, 0.99, False, None)
    assert model.batch_size == auto.choose(Problem(VECTOR), 1000)["batch_size"] != 32
    assert NDQN("auto", NoiseEnv(), policy_kwargs={"net_arch": [5]}).torso is None


def test_settings_follow_each_budget_but_for_those_set_since(tmp_path):
    model = planned(NDQN("auto", NoiseEnv()), 2000)
    short = model.gradient_steps, model.learning_starts
    model.gamma = 0.5
    model.save(tmp_path / "model")
    model = planned(NDQN.load(tmp_path / "model", NoiseEnv(), batch_size=7), 10**6)
    assert model.gradient_steps < short[0] and model.learning_starts > short[1]
    assert (model.gamma, model.batch_size) == (0.5, 7)


def test_each_further_call_of_learn_has_a_whole_fall_of_the_rate():
    model, rates = NDQN("auto", NoiseEnv(), **FEW).learn(16), []
    note = ConvertCallback(lambda *_: rates.append(model.lr_schedule(model._current_progress_remaining)) or True)
    model.learn(16, note, reset_num_timesteps=False)
    assert (rates[0], model.lr_schedule(0)) == pytest.approx((model.learning_rate.start, model.learning_rate.end))


def test_an_endless_run_has_schedules_that_end():
    model = planned(NDQN("auto", NoiseEnv()), np.inf)
    assert model.epsilon[-1][0] < 10**6 and model.lr_schedule(model._current_progress_remaining) > 0


def test_it_resumes_exactly(tmp_path):
    whole = NDQN("auto", SavingEnv(), **FEW).learn(40)
    interrupt(NDQN("auto", SavingEnv(), **FEW), tmp_path, 40, 22)
    resumed = NDQN("auto", SavingEnv(), **FEW).learn(40, SnapshotCallback(tmp_path, resume=True))
    assert th.equal(weights(resumed), weights(whole))


def test_it_needs_spaces():
    with pytest.raises(ValueError, match="Pass an env"):
        NDQN("auto", None)


@pytest.mark.parametrize(("wanted", "waited", "updates"), [(0, 0, 56), (2, 15, 41), (99, 25, 31)])
def test_the_warm_up_waits_for_rewards_for_half_the_run_at_most(wanted, waited, updates):
    env = ScriptedEnv([0, *[(0, 0.0, False, False)] * 9, (0, 1.0, True, False)])
    model = small_model(env=env, wait_for_rewards=wanted, learning_starts=4, train_freq=1, epsilon={0: 1, 100: 0})
    assert (model.learn(60)._n_updates, model.exploration_rate) == (updates, pytest.approx(0.4 + waited / 100))


@pytest.mark.parametrize(("policy", "space"), [("CnnPolicy", GRID), ("MultiInputPolicy", spaces.Dict(grid=GRID))])
def test_a_named_policy_that_cannot_read_a_grid_points_to_it(policy, space):
    with pytest.raises(ValueError, match=r'too small.*use the policy "auto"'):
        NDQN(policy, NoiseEnv(space))


def test_settings_made_before_the_first_run_or_at_a_load_stand(tmp_path):
    model = NDQN("auto", NoiseEnv())
    model.learning_rate, model.batch_size = 1e-5, 8
    planned(model, 100).save(tmp_path / "model")
    assert (model.learning_rate, model.batch_size, model.gamma) == (1e-5, 8, 0.9)
    for is_new in (True, False):
        loaded = NDQN.load(tmp_path / "model", NoiseEnv(), gamma=0.9, exploration_initial_eps=0.05, torso=model.torso)
        planned(loaded, 10**5, reset_num_timesteps=is_new)
        assert (loaded.gamma, loaded.exploration_rate, loaded.torso) == (0.9, 0.05, model.torso)


def test_a_run_that_finds_rewards_in_other_ways_does_not_wait_and_one_that_waits_is_random():
    assert planned(NDQN("auto", NoiseEnv(), bonus="counts"), 100).wait_for_rewards == 0
    model = small_model(env=ScriptedEnv([0, (0, 0.0, True, False)]), wait_for_rewards=1, epsilon=0)
    assert model.learn(60, ConvertCallback(lambda *_: model.num_timesteps < 20)).exploration_rate == 1


def test_a_normalised_grid_is_read_as_numbers():
    env = VecNormalize(make_vec_env(lambda: NoiseEnv(spaces.Box(0, 2, (3, 3), np.int8))))
    assert not NDQN("auto", env).cell_codes
    with pytest.raises(ValueError, match="VecNormalize would turn a grid's codes into fractions"):
        NDQN("auto", env, cell_codes=True)


def test_the_background_of_images_may_come_from_demonstrations():
    model = show(NDQN("auto", NoiseEnv(spaces.Box(0, 255, (1, 36, 36), np.uint8)), batch_size=2, backend="torch"))
    assert model.learn_offline(1).q_net.inputs.centering.background.mean() == pytest.approx(127, abs=5)


def test_the_zoo_takes_it(zoo):
    model = NDQN.load(zoo("-n", 4, env="FrozenLake-v1") / "FrozenLake-v1_1" / "FrozenLake-v1")
    assert (model.autoscale, model.learning_starts) == (True, 100)


def test_an_empty_part_of_a_dict_has_nothing_to_scale():
    space = spaces.Dict(empty=spaces.Box(0, 1, (0,)), vector=VECTOR)
    assert NDQN("auto", NoiseEnv(space), **FEW).learn(16)._n_updates > 0
