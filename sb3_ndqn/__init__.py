"""DQN for Stable-Baselines3 and RL Zoo, with n-step returns, double targets and a dueling network."""

from sb3_ndqn import callbacks, envs  # noqa: F401 (so that `import sb3_ndqn` is enough to reach them)
from sb3_ndqn.logged.tables.reading import read_table
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.networks.heads import Head, Target
from sb3_ndqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_ndqn.replay.samplers import Sampler
from sb3_ndqn.transition import Sample
from sb3_ndqn.use.agent import Agent
from sb3_ndqn.use.validation import validate
from sb3_ndqn.zoo.registration import register
from sb3_ndqn.zoo.resuming import resume

__all__ = [
    "NDQN",
    "Agent",
    "CnnPolicy",
    "Head",
    "MlpPolicy",
    "MultiInputPolicy",
    "Sample",
    "Sampler",
    "Target",
    "read_table",
    "register",
    "resume",
    "validate",
]
