"""A run's `vecnormalize.pkl`. It is read as data, where the Zoo would run it as a pickle."""

import pickle
from pathlib import Path

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ndqn.encoding.pickles import read_pickle
from sb3_ndqn.persistence.atomic import atomic_write
from sb3_ndqn.spaces.observations import by_key

_FLAGS = ("training", "norm_obs", "norm_reward")
_NUMBERS = ("clip_obs", "clip_reward", "gamma", "epsilon")


def save_normalizer(model: BaseAlgorithm, folder: str) -> None:
    if (normalizer := model.get_vec_normalize_env()) is not None:
        with atomic_write(Path(folder, "vecnormalize.pkl")) as file:
            pickle.dump(normalizer, file)


def read_normalizer(path: Path, env: VecEnv) -> VecNormalize:
    """Wrap the env in a VecNormalize that has the saved settings and statistics."""
    try:
        saved = read_pickle(path.read_bytes()).content
        settings = {name: bool(saved[name]) for name in _FLAGS} | {name: float(saved[name]) for name in _NUMBERS}
        normalizer = VecNormalize(env, norm_obs_keys=saved.get("norm_obs_keys"), **settings)  # type: ignore[arg-type]
        pairs = [(normalizer.ret_rms, saved["ret_rms"])]
        if normalizer.norm_obs:
            pairs += [(own, by_key(saved["obs_rms"])[key]) for key, own in by_key(normalizer.obs_rms).items()]
        for own, theirs in pairs:
            own.mean = np.array(theirs.content["mean"], float).reshape(own.mean.shape)
            own.var = np.array(theirs.content["var"], float).reshape(own.var.shape)
            own.count = float(theirs.content["count"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} does not hold VecNormalize's statistics for this env ({error!r}). "
            "Use the env that the model was trained on, or remove the file."
        ) from error
    return normalizer
