"""Teaching a VecNormalize the statistics of a log, as if its steps had passed through it."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ndqn.replay.rows import Rows
from sb3_ndqn.spaces.observations import by_key


class Normalizing:
    """The replay keeps raw values and normalises them when it samples, so a log is raw too."""

    def __init__(self, normalizer: VecNormalize, space: spaces.Space) -> None:
        if normalizer.norm_obs and normalizer.observation_space != space:
            raise ValueError(
                "add_data cannot normalise a log's observations, as a wrapper outside VecNormalize reshapes them. "
                "Make VecNormalize the outermost wrapper, or drop it and set autoscale=True."
            )
        self._normalizer, self._return = normalizer, 0.0

    def update(self, rows: Rows) -> None:
        normalizer = self._normalizer
        if not normalizer.training:
            return
        for key, statistics in by_key(normalizer.obs_rms).items() if normalizer.norm_obs else ():
            statistics.update(rows.obs[key].astype(np.float64))
        returns = []
        for reward, done in zip(rows.rewards.tolist(), rows.dones.tolist(), strict=True):
            returns.append(self._return * normalizer.gamma + reward)
            self._return = 0.0 if done else returns[-1]
        normalizer.ret_rms.update(np.array(returns))
