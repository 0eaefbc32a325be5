"""Stopping a run that takes no snapshots, so that the manager can save its model."""

from functools import partial

from stable_baselines3.common.callbacks import BaseCallback

from sb3_ndqn.callbacks import TrainingInterrupted
from sb3_ndqn.callbacks.signals import StopRequest
from sb3_ndqn.ndqn import NDQN


def raise_if_asked(request: StopRequest) -> None:
    """End the program with the status of the signal, if one has come."""
    if request.signal is not None:
        raise TrainingInterrupted(128 + request.signal)


class StopAtSignal(BaseCallback):
    """Raises TrainingInterrupted once `request` has heard a signal: between rollouts, or while waiting for actors."""

    model: NDQN

    def __init__(self, request: StopRequest) -> None:
        super().__init__()
        self._stop_if_asked = partial(raise_if_asked, request)

    def _init_callback(self) -> None:
        parts = self.model.parts
        parts.while_waiting.append(self._stop_if_asked)
        parts.until_learn_ends.callback(parts.while_waiting.remove, self._stop_if_asked)

    def _on_rollout_start(self) -> None:
        self._stop_if_asked()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self._stop_if_asked()
