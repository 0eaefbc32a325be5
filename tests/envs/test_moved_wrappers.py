"""Files of the releases name our wrappers by the modules that they had then."""

import pickle

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ndqn import NDQN, envs
from sb3_ndqn.encoding.gate import Gate
from sb3_ndqn.encoding.references import unpickle
from sb3_ndqn.envs.recipes.record import EnvRecord
from tests.masked_envs import MethodMaskEnv

RELEASED = """
envs.adapting.as_vec_env envs.bonus_wrappers.VecCountBonus envs.bonus_wrappers.VecEValueBonus
envs.episode_cap.EpisodeCap envs.gym_vector.GymVecEnv envs.masks.ReportFinalMask envs.masks._ArrayWithMasks
envs.masks._reset envs.masks._step_wait envs.native_atari.NativeAtariVecEnv envs.plain_spaces.PlainSpaces
envs.plain_spaces.VecPlainSpaces envs.plain_spaces.plain envs.resumable.ResumableEnv envs.rom.RomAtariEnv
envs.self_play.SelfPlayEnv envs.self_play_seats.SeatWatch envs.sparse.DeepSea envs.sparse.SparseChain
envs.whole_games.real_reset common.actions.Actions common.layout.Field common.layout.Layout
common.masks.ArrayWithMasks common.masks.DictWithMasks common.masks.TupleWithMasks
"""


@pytest.mark.parametrize("path", RELEASED.split())
def test_a_pickle_finds_each_by_its_released_path(path):
    module, _, name = path.rpartition(".")
    assert callable(unpickle(f"csb3_ndqn.{module}\n{name}\n.".encode()))


@pytest.mark.parametrize(
    ("wrapper", "trust", "kind"),
    [
        ("sb3_ndqn.envs.masks.ReportFinalMask", False, envs.ReportFinalMask),
        ("sb3_ndqn.envs.plain_spaces.PlainSpaces", False, envs.PlainSpaces),
        ({"sb3_ndqn.envs.resumable.ResumableEnv": {}}, False, envs.ResumableEnv),
        ("sb3_ndqn.envs.plain_spaces.plain", True, object),
    ],
)
def test_a_recipe_builds_its_env_from_released_paths(wrapper, trust, kind):
    model = NDQN("MlpPolicy", "CartPole-v1", backend="torch")
    record = EnvRecord(model.observation_space, model.action_space)
    record.recipe = {"env_id": "CartPole-v1", "env_kwargs": {}, "env_wrapper": [wrapper]}
    record.came_from(Gate("old.zip", trust))
    assert isinstance(record.make_env(1, 0).envs[0], kind)


def test_a_normalizer_that_passes_masks_is_saved_without_its_env():
    content = pickle.dumps(envs.pass_masks(VecNormalize(make_vec_env(MethodMaskEnv))))
    assert b"MethodMaskEnv" not in content
    env = pickle.loads(content)
    env.set_venv(make_vec_env(MethodMaskEnv))
    assert np.array_equal(env.reset().action_masks, env.get_attr("mask"))
