"""The driver in an actor's process, which plays copies of the env and the network, and the messages that it trades."""

import time
import warnings
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch as th
import zstandard
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import nn

from sb3_ndqn.acting.guides import Bootstrap, Guide
from sb3_ndqn.acting.player import Exploring, Player
from sb3_ndqn.acting.weights import PlayingWeights
from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.distributed.actors.env_calls import Calls, repeat_calls
from sb3_ndqn.distributed.actors.monitors import GameRow, catch_games
from sb3_ndqn.envs.source import Outcome
from sb3_ndqn.envs.state.vec_state import load_statistics
from sb3_ndqn.envs.vec_source import VecEnvSource, require_finite
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.run.play import Play
from sb3_ndqn.run.progress import Progress
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import ACTOR_KEY, Transition


class Blueprint(NamedTuple):
    """What every actor is built from."""

    env: bytes
    actions: Actions
    network: nn.Module
    may_use_kernels: bool
    exploration_repeat: int


class Weights(NamedTuple):
    tensors: list[np.ndarray]
    statistics: StateDict  # of VecNormalize
    updates: int  # that the learner had taken


class Order(NamedTuple):
    """Asks an actor to go on with its batch."""

    steps: int  # of a whole batch
    seconds: float  # it answers after its first step past these, with or without a batch
    epsilon: float  # of the schedule
    needs_values: bool  # of random actions too, for first priorities


@dataclass
class Played:
    """One step of an actor's envs. The pickle holds the arrays that its fields share only once."""

    obs: Observation  # as the network saw it
    values: np.ndarray | None
    outcome: Outcome
    transition: Transition
    arrived: Observation  # the `obs` of the next transition
    unnormalized: Any  # under VecNormalize, the observations and the returns that it counted
    games: list[GameRow]


@dataclass
class Parcel:
    """A batch of steps on its way to the learner."""

    updates: int  # of the oldest weights that played it
    warnings: set[str]
    seconds: float = 0.0  # that it took to play
    content: bytes = b""  # a compressed pickle of the list of Played


class Worker:
    def __init__(self, blueprint: Blueprint, seed: int, env_calls: Calls) -> None:
        th.set_num_threads(1)
        set_random_seed(seed)
        self.env: VecEnv = cloudpickle.loads(blueprint.env)
        self._network = blueprint.network
        self._normalizer = unwrap_vec_normalize(self.env)
        self._games = catch_games(self.env)
        self.env.seed(seed)
        if env_calls:
            self.env.reset()  # as the learner's env was, before those calls
            repeat_calls(self.env, env_calls)
        self._progress = Progress()
        self._progress.obs = deepcopy(self.env.reset())
        self._progress.raw_obs = self._normalizer and self._normalizer.get_original_obs()
        require_finite("observation", self._progress.obs, 0)
        actions = blueprint.actions
        source = VecEnvSource(self.env, actions, Masks(actions, self.env.observation_space))
        self._player = _make_player(blueprint, self.env, actions)
        self._player.seed(np.random.default_rng(seed))
        self._play = Play(source, self._player, actions, self._progress)
        self._play.act(Exploring(0, 1))  # so that no step waits for the compiler
        self._steps: list[Played] = []

    def play(self, order: Order, stamp: Info, env_calls: Calls, weights: Weights | None) -> Parcel | None:
        """Go on with the batch, and return it once it is whole. `stamp` has the actor's own ε, and goes into infos."""
        began = time.monotonic()
        if weights is not None:
            self._load(weights)
        if not self._steps:
            self._parcel = Parcel(self._progress.updates, set())
        with warnings.catch_warnings(record=True) as raised:
            repeat_calls(self.env, env_calls)
            while len(self._steps) < order.steps and time.monotonic() < began + order.seconds:
                self._steps.append(self._step(stamp, order.needs_values))
        self._parcel.warnings.update(str(each.message) for each in raised)
        self._parcel.seconds += time.monotonic() - began
        if len(self._steps) < order.steps:
            return None
        self._parcel.content = zstandard.compress(cloudpickle.dumps(self._steps), level=1)
        self._steps = []
        return self._parcel

    def _load(self, weights: Weights) -> None:
        for tensor, values in zip(tensors_of(self._network), weights.tensors, strict=True):
            np.copyto(tensor, values)
        load_statistics(self._normalizer, weights.statistics)
        self._progress.updates = weights.updates

    def _step(self, stamp: Info, needs_values: bool) -> Played:
        progress, normalizer = self._progress, self._normalizer
        obs, earlier_returns = progress.obs, normalizer and normalizer.gamma * normalizer.returns
        choice = self._play.act(Exploring(stamp["epsilon"], 1))
        next_obs, rewards, dones, infos = self._play.source.step(choice.actions)
        about = {ACTOR_KEY: stamp | {"step": progress.steps // self.env.num_envs}}
        # A vector env may write its next step into the same arrays, and a batch keeps many steps.
        outcome = Outcome(deepcopy(next_obs), rewards.copy(), dones.copy(), [info | about for info in infos])
        progress.steps += self.env.num_envs
        transition = self._play.observe(choice.buffer_actions, outcome)
        values = self._player.last_values
        if values is None and needs_values:
            values = self._player.legal_values(obs, transition.masks)
        unnormalized = normalizer and (normalizer.get_original_obs(), earlier_returns + transition.rewards)
        games = self._games.copy()
        self._games.clear()
        return Played(obs, values, outcome, transition, progress.raw_obs, unnormalized, games)


def tensors_of(network: nn.Module) -> list[np.ndarray]:
    """List a network's weights and statistics. On a CPU, the arrays share their memory with it."""
    return [each.numpy(force=True) for each in (*network.parameters(), *network.buffers())]


def _make_player(blueprint: Blueprint, env: VecEnv, actions: Actions) -> Player:
    """Bonuses are left to the learner, which counts the visits of all actors."""
    holder: Any = BaseModel(env.observation_space, actions.flat)
    holder.q_net = blueprint.network
    heads = as_network(blueprint.network).heads
    guides: list[Guide] = [Bootstrap(heads, mask_probability=1)] if heads > 1 else []
    weights = PlayingWeights(holder, blueprint.may_use_kernels)
    return Player(weights, actions, env.num_envs, blueprint.exploration_repeat, guides)
