"""The Zoo's writers, changed so that a file is whole or absent and a log's failure only warns.

The callbacks keep their bases' names, by which snapshots know them.
"""

import io
import pickle
from pathlib import Path
from typing import Any

from rl_zoo3 import callbacks as zoo_callbacks
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ndqn.envs.state.vec_state import forgive_monitors
from sb3_ndqn.log_failures import forgive
from sb3_ndqn.persistence.atomic import atomic_write
from sb3_ndqn.persistence.callback_state import write_evaluations


def save_normalizer(model: BaseAlgorithm, folder: str) -> None:
    if (normalizer := model.get_vec_normalize_env()) is not None:
        with atomic_write(Path(folder, "vecnormalize.pkl")) as file:
            pickle.dump(normalizer, file)


class SaveVecNormalizeCallback(zoo_callbacks.SaveVecNormalizeCallback):
    """For a new best model, so it saves at every call."""

    def _on_step(self) -> bool:
        save_normalizer(self.model, self.save_path)
        return True


class EvalCallback(callbacks.EvalCallback):
    log_path: Any

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        path, self.log_path = self.log_path, io.BytesIO()  # SB3 keeps the results only if it can write them somewhere
        try:
            return super()._on_step()
        finally:
            self.log_path = path
            write_evaluations(self)


class CallbackList(callbacks.CallbackList):
    """Holds a run's callbacks. It is the first to see the logger, which `learn` makes."""

    def _init_callback(self) -> None:
        forgive_monitors(self.training_env)
        for output in self.logger.output_formats:
            forgive(output, f"The log's {type(output).__name__}", "write", "write_sequence")
        super()._init_callback()
