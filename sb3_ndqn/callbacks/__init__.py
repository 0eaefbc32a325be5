"""Callbacks for `NDQN.learn`."""

from sb3_ndqn.callbacks.control_file import ControlFile
from sb3_ndqn.callbacks.episode_log import EpisodeLog
from sb3_ndqn.callbacks.log_bonus import LogBonus
from sb3_ndqn.callbacks.self_play import SelfPlay
from sb3_ndqn.callbacks.signals import TrainingInterrupted
from sb3_ndqn.callbacks.snapshots import SnapshotCallback
from sb3_ndqn.callbacks.stop_when_solved import StopWhenSolved
from sb3_ndqn.callbacks.training_mean import StopAtMean

__all__ = [
    "ControlFile",
    "EpisodeLog",
    "LogBonus",
    "SelfPlay",
    "SnapshotCallback",
    "StopAtMean",
    "StopWhenSolved",
    "TrainingInterrupted",
]
