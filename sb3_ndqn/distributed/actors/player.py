"""What runs in an actor's process: the usual Actor and Source, on copies of the network and of the env."""

import time
import warnings
from copy import deepcopy
from typing import Any, cast

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ndqn.acting.actor import Actor, Exploring
from sb3_ndqn.acting.guides import Bootstrap, Guide
from sb3_ndqn.acting.recurrent import RecurrentActor
from sb3_ndqn.distributed.actors.messages import Batch, Blueprint, Order, Played, Weights, pack
from sb3_ndqn.distributed.actors.monitor_relay import RowCatcher
from sb3_ndqn.distributed.actors.original import repeat_calls
from sb3_ndqn.distributed.actors.priorities import first_errors
from sb3_ndqn.envs.source import Outcome
from sb3_ndqn.envs.state.vec_state import load_statistics
from sb3_ndqn.envs.vec_source import VecEnvSource, require_finite
from sb3_ndqn.learning.acting_network import ActingNetwork
from sb3_ndqn.native.evaluator import Evaluator
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.networks.q_network import state_width
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import Observation


class Player:
    def __init__(self, blueprint: Blueprint, seed: int, env_calls: tuple[bytes, ...]) -> None:
        th.set_num_threads(1)
        set_random_seed(seed)
        self.env: VecEnv = cloudpickle.loads(blueprint.env)
        self._blueprint, self._normalizer = blueprint, unwrap_vec_normalize(self.env)
        self._actions, self._games = Actions(self.env.action_space), RowCatcher(self.env)
        self._actor = _make_actor(blueprint, self.env, self._actions)
        self.env.seed(seed)
        if env_calls:
            self.env.reset()  # as the learner's env was, before them
            repeat_calls(self.env, env_calls)
        self._obs = self._stored_obs = cast(Observation, deepcopy(self.env.reset()))
        require_finite("observation", self._obs, 0)
        self._source = VecEnvSource(self.env, self._actions, Masks(self._actions, self.env.observation_space))
        if self._normalizer is not None and self._source.stores_raw:
            self._stored_obs = cast(Observation, self._normalizer.get_original_obs())
        self._actor.act(self._obs, self._stored_obs, None, Exploring(0, 1))  # so that no step waits for the compiler
        self._actor.seed(np.random.default_rng(seed))
        self._transitions = self._updates = 0
        self._begin_batch()

    def play(self, order: Order, weights: Weights | None) -> Batch | None:
        """None if the batch takes longer. The next order then goes on with it."""
        began = time.monotonic()
        if weights is not None:
            self._load(weights)
        if not self._steps:
            self._oldest_updates = self._updates
        with warnings.catch_warnings(record=True) as raised:
            repeat_calls(self.env, order.env_calls)
            while len(self._steps) < order.steps and time.monotonic() < began + order.seconds:
                self._steps.append(self._step(order.epsilon))
        self._warnings |= {str(each.message) for each in raised}
        if len(self._steps) < order.steps:
            self._seconds += time.monotonic() - began
            return None
        content = pack(self._with_errors(order) if self._blueprint.estimates_errors else self._steps)
        seconds = self._seconds + time.monotonic() - began
        batch = Batch(content, len(self._steps), seconds, self._oldest_updates, sorted(self._warnings))
        self._begin_batch()
        return batch

    def _begin_batch(self) -> None:
        self._steps: list[Played] = []
        self._warnings: set[str] = set()
        self._seconds = 0.0

    @th.no_grad()
    def _load(self, weights: Weights) -> None:
        network = self._blueprint.network
        for tensor, values in zip([*network.parameters(), *network.buffers()], weights.tensors, strict=True):
            np.copyto(tensor.detach().numpy(), values)
        load_statistics(self._normalizer, weights.statistics)
        self._updates = weights.updates

    def _step(self, epsilon: float) -> Played:
        actor, source, obs = self._actor, self._source, self._obs
        masks = source.masks(obs)
        flat = actor.act(obs, self._stored_obs, masks, Exploring(epsilon, 1))
        values = actor.last_values
        if values is None and self._blueprint.estimates_errors:
            values = actor.legal_values(obs, masks)
        outcome = _own_copy(source.step(self._actions.decode(flat)))
        self._transitions += self.env.num_envs
        transition, arrived = source.collect(self._stored_obs, self._actions.to_index(flat), outcome, self._transitions)
        self._obs, self._stored_obs = outcome.obs, arrived
        unnormalized = None if self._normalizer is None else cast(Observation, self._normalizer.get_original_obs())
        return Played(obs, values, outcome, actor.observe(transition), arrived, unnormalized, self._games.take())

    def _with_errors(self, order: Order) -> list[Played]:
        errors = first_errors(
            q_values=np.stack([cast(np.ndarray, step.values).mean(axis=1) for step in self._steps]),
            actions=np.stack([step.transition.actions for step in self._steps]),
            rewards=np.stack([step.outcome.rewards for step in self._steps]),
            dones=np.stack([step.transition.dones for step in self._steps]).astype(bool),
            timeouts=np.stack([step.transition.timeouts for step in self._steps]),
            returns=order.returns,
        )
        errors /= as_network(self._blueprint.network).units.deviation  # as the learner's are
        return [
            step._replace(transition=step.transition._replace(errors=row))
            for step, row in zip(self._steps, errors, strict=True)
        ]


def _make_actor(blueprint: Blueprint, env: VecEnv, actions: Actions) -> Actor:
    """Bonuses are left to the learner, which counts the visits of all actors."""
    network, kernels = blueprint.network, Evaluator()
    holder: Any = BaseModel(env.observation_space, actions.flat)
    holder.q_net = network
    acting = ActingNetwork(holder, blueprint.downscale)

    def values(obs: Observation, rng: np.random.Generator) -> np.ndarray:
        quick = kernels.for_batch(network, acting.shrunk(obs)) if blueprint.may_use_kernels else None
        return acting.values(obs, rng) if quick is None else quick[:, None]

    heads = as_network(network).heads
    guides: list[Guide] = [Bootstrap(heads, mask_probability=1)] if heads > 1 else []
    exploring = actions, env.num_envs, blueprint.exploration_repeat, guides
    width = state_width(network)
    actor = RecurrentActor(acting.step, width, *exploring) if width else Actor(values, *exploring)
    actor.restart()
    return actor


def _own_copy(outcome: Outcome) -> Outcome:
    """A vector env may write its next step into the same arrays, and a batch keeps many."""
    obs, rewards, dones, infos = outcome
    return Outcome(deepcopy(obs), rewards.copy(), dones.copy(), [dict(info) for info in infos])
