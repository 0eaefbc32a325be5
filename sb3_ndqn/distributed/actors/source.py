"""The Source that hands the learner its actors' steps, one at a time, as if it had taken them itself."""

import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import NamedTuple, cast

import cloudpickle
import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize
from torch import nn

from sb3_ndqn.aliases import Info
from sb3_ndqn.config.kinds import Actors
from sb3_ndqn.distributed.actors.fleet import Briefing, Delivery, Fleet, seconds_to_start
from sb3_ndqn.distributed.actors.hosts import on_ray
from sb3_ndqn.distributed.actors.messages import Blueprint, Order, Played, Weights, unpack
from sb3_ndqn.distributed.actors.monitor_relay import RowWriter
from sb3_ndqn.distributed.actors.original import Original
from sb3_ndqn.distributed.actors.rates import Rates, Timing
from sb3_ndqn.envs.source import Outcome, Turn
from sb3_ndqn.envs.state.vec_state import dump_statistics
from sb3_ndqn.envs.vec_source import VecEnvSource
from sb3_ndqn.overrides import replaced
from sb3_ndqn.replay.replay import Returns
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import ACTOR_KEY, Transition

_PUBLICATIONS_PER_ROUND = 4  # of weights, while each actor sends one batch
_SECONDS_PER_ORDER = 10  # a slow actor is asked this often, which shows that it lives, and lets it be dismissed


class Demand(NamedTuple):
    """Where the learner stands."""

    actors: Actors
    epsilon: float
    returns: Returns
    network: nn.Module  # that no update is touching
    updates: int
    rng: np.random.Generator


class ActorSource:
    """The actors start when the first step is wanted, and end with `close`. `local` is of the learner's own env."""

    def __init__(
        self,
        local: VecEnvSource,
        original: Original,
        masks: Masks,
        blueprint: Callable[[nn.Module], Blueprint],
        demand: Callable[[], Demand],
        while_waiting: list[Callable[[], None]],
    ) -> None:
        self.env, self.stores_raw = local.env, local.stores_raw
        self._masks, self._blueprint, self._demand, self._while_waiting = masks, blueprint, demand, while_waiting
        self._original, self._monitors, self._rates = original, RowWriter(self.env), Rates()
        self._normalizer = unwrap_vec_normalize(self.env)
        self._returns: dict[int, np.ndarray] = {}  # by which it scales rewards, of each actor's envs
        self._until_closed = ExitStack()
        self._fleet: Fleet | None = None
        self._delivery: Delivery | None = None
        self._steps: deque[Played] = deque()  # that are left of the delivery
        self._delivered_at, self._age = 0.0, 0  # of the delivery, and of its weights
        self._batches_to_publication = 0
        self._warnings: set[str] = set()

    def turn(self) -> Turn:
        if self._fleet is not None:
            self._fleet.attend()
        is_after_gap = not self._steps and self._take_delivery()
        delivery, played = cast(Delivery, self._delivery), self._steps.popleft()
        self._played, transition = played, played.transition
        step = delivery.first_step + delivery.batch.steps - len(self._steps) - 1
        about = {"number": delivery.member.number, "step": step} | delivery.rung._asdict()
        for info in transition.infos:
            info[ACTOR_KEY] = about
        if self._masks.in_info and transition.masks is not None:
            self._masks.remember(played.obs, transition.masks)
        return Turn(played.obs, transition.obs, transition.actions, played.values, is_after_gap)

    def masks(self, obs: Observation) -> np.ndarray | None:
        return self._played.transition.masks

    def step(self, actions: np.ndarray) -> Outcome:
        self._monitors.write(self._played.games)
        if self._normalizer is not None:
            self._update_statistics(self._normalizer, self._played)
        return self._played.outcome

    def collect(
        self, obs: Observation, actions: np.ndarray, outcome: Outcome, step: int
    ) -> tuple[Transition, Observation]:
        return self._played.transition, self._played.arrived  # they share their arrays with what callbacks saw

    def log(self, logger: Logger) -> None:
        if self._fleet is not None:
            count = len(self._fleet.at_work)
            figures = self._rates.figures(count) | {"count": count, "replaced": self._fleet.replaced}
            for name, value in figures.items():
                logger.record(f"actors/{name}", value, exclude="tensorboard" if isinstance(value, str) else None)

    def close(self) -> None:
        self._until_closed.close()

    def _update_statistics(self, normalizer: VecNormalize, played: Played) -> None:
        """Let it take the step as if its own env had."""
        about, dones = played.transition.infos[0][ACTOR_KEY], played.outcome.dones
        raw = played.unnormalized, played.transition.rewards, dones, [Info() for _ in dones]
        normalizer.returns = self._returns[about["number"]] if about["step"] else np.zeros(len(dones))
        with replaced(normalizer, "venv", SimpleNamespace(step_wait=lambda: raw)):
            normalizer.step_wait()
        self._returns[about["number"]] = normalizer.returns

    def _take_delivery(self) -> bool:
        """Returns whether its steps do not follow on from the last."""
        previous, demand = self._delivery, self._demand()
        fleet = self._fleet or self._start(demand)
        if self._batches_to_publication <= 0:
            self._publish(demand)
            self._batches_to_publication = len(fleet.at_work) // _PUBLICATIONS_PER_ROUND
        self._batches_to_publication -= 1
        if previous is not None:
            batch, learning = previous.batch, time.perf_counter() - self._delivered_at
            self._rates.add(Timing(batch.steps * self.env.num_envs, batch.seconds, learning, self._age))
        actors = demand.actors
        order = Order(actors["steps"], min(actors["timeout"] / 2, _SECONDS_PER_ORDER), demand.epsilon, demand.returns)
        briefing = Briefing(actors["count"], actors["timeout"], order, self._weights)
        delivery = self._delivery = fleet.next_delivery(briefing, self._while_waiting)
        self._delivered_at, self._age = time.perf_counter(), demand.updates - delivery.batch.updates
        self._steps.extend(unpack(delivery.batch.content))
        for message in set(delivery.batch.warnings) - self._warnings:
            self._warnings.add(message)
            warnings.warn(f"In an actor: {message}", stacklevel=1)
        return previous is None or previous.member is not delivery.member

    def _start(self, demand: Demand) -> Fleet:
        blueprint = cloudpickle.dumps(self._blueprint(demand.network))
        seconds = seconds_to_start(demand.actors["timeout"])
        self._hosts = self._until_closed.enter_context(on_ray(blueprint, demand.actors["count"], seconds))
        self._fleet = Fleet(self._hosts, self._original, demand.rng)
        self._until_closed.callback(self._fleet.close)
        return self._fleet

    def _publish(self, demand: Demand) -> None:
        tensors = [each.numpy(force=True) for each in (*demand.network.parameters(), *demand.network.buffers())]
        statistics = dump_statistics(self._normalizer)
        self._weights = self._hosts.share(Weights(tensors, statistics, demand.updates))
