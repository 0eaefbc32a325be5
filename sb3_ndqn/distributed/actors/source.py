"""The Source that hands the learner its actors' steps, one at a time, as if it had taken them itself."""

import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count
from statistics import fmean
from typing import Any

import cloudpickle
import numpy as np
import zstandard
from stable_baselines3.common.logger import Logger

from sb3_ndqn.acting.weights import resting_copy
from sb3_ndqn.config.kinds import Actors, with_count
from sb3_ndqn.config.values import check
from sb3_ndqn.distributed.actors.env_calls import EnvCalls
from sb3_ndqn.distributed.actors.fleet import Fleet, seconds_to_start
from sb3_ndqn.distributed.actors.hosts import on_ray
from sb3_ndqn.distributed.actors.monitors import monitors_of, write_games
from sb3_ndqn.distributed.actors.priorities import first_errors
from sb3_ndqn.distributed.actors.worker import Blueprint, Order, Played, Weights, tensors_of
from sb3_ndqn.envs.source import Outcome, Turn
from sb3_ndqn.envs.state.vec_state import dump_statistics
from sb3_ndqn.envs.vec_source import VecEnvSource
from sb3_ndqn.networks.heads import Head
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.networks.torch_private import player_of
from sb3_ndqn.run.run import Run
from sb3_ndqn.spaces.observations import Observation, by_key
from sb3_ndqn.transition import Transition

_PUBLICATIONS_PER_ROUND = 4  # of weights, while each actor sends one batch
_SECONDS_PER_ORDER = 10  # a slow actor is asked this often, which shows that it lives, and lets it be dismissed
_TIMED_BATCHES = 32
# A batch's transitions, the seconds that its actor and the learner spent on it, and its weights' age in updates.
Timing = tuple[int, float, float, int]


class ActorSource:
    """Starts the actors when the first step is wanted, and ends them with `learn`. `local` is the env's own source."""

    def __init__(self, run: Run, local: VecEnvSource, env_copy: bytes, calls: EnvCalls) -> None:
        self.env = local.env
        self.stores_raw = local.stores_raw
        self._run = run
        self._monitors = monitors_of(self.env)
        self._actors_at_start = run.config.actors
        self._fleet: Fleet | None = None
        self._timings: deque[Timing] = deque(maxlen=_TIMED_BATCHES)
        self._steps = self._receive(env_copy, calls)

    def turn(self) -> Turn:
        self._played, is_after_gap = next(self._steps)
        obs, transition = self._played.obs, self._played.transition
        if self._run.masks.source == "info" and transition.masks is not None:
            self._run.masks.remember(obs, transition.masks)
        return Turn(obs, transition.obs, transition.actions, self._played.values, is_after_gap)

    def masks(self, obs: Observation) -> np.ndarray | None:
        return self._played.transition.masks

    def step(self, actions: np.ndarray) -> Outcome:
        write_games(self._monitors, self._played.games)
        if self._run.normalizer is not None:
            _count_step(self._run.normalizer, self._played)
        return self._played.outcome

    def collect(self, *_: Any, **__: Any) -> tuple[Transition, Observation]:
        return self._played.transition, self._played.arrived  # they share their arrays with what callbacks saw

    def log(self, logger: Logger) -> None:
        if self._fleet is not None and self._timings:
            at_work = len(self._fleet.at_work)
            figures = rates(self._timings, at_work) | {"count": at_work, "replaced": self._fleet.replaced}
            for name, value in figures.items():
                logger.record(f"actors/{name}", value, exclude="tensorboard" if isinstance(value, str) else None)

    def _receive(self, env_copy: bytes, calls: EnvCalls) -> Iterator[tuple[Played, bool]]:
        """Start the actors. Yield each of their steps, and whether the one before it was of other episodes."""
        run, config, actors = self._run, self._run.config, self._actors()
        run.wait()
        if run.backend == "native":  # or each actor on this machine would compile the kernels
            run.player.legal_values(run.progress.obs, None)
        network = resting_copy(player_of(run.policy)).cpu()
        blueprint = Blueprint(env_copy, run.actions, network, config.backend != "torch", config.exploration_repeat)
        starting = on_ray(cloudpickle.dumps(blueprint), actors["count"], seconds_to_start(actors["timeout"]))
        hosts = run.until_learn_ends.enter_context(starting)
        fleet = self._fleet = Fleet(hosts, calls, run.player.rng, run.while_waiting)
        run.until_learn_ends.callback(fleet.close)
        # The priorities of a distributional head are its losses, which acting does not give.
        wants_errors = bool(config.prioritized) and type(as_network(network).head) is Head
        previous, told = None, set[str]()
        for number in count():
            actors, progress = self._actors(), run.progress
            if number % max(len(fleet.at_work) // _PUBLICATIONS_PER_ROUND, 1) == 0:
                tensors = tensors_of(player_of(run.policy))
                weights = hosts.share(Weights(tensors, dump_statistics(run.normalizer), progress.updates))
            epsilon = 1.0 if progress.steps < run.warm_up else progress.epsilon
            seconds = min(actors["timeout"] / 2, _SECONDS_PER_ORDER)
            order = Order(actors["steps"], seconds, epsilon, wants_errors)
            life, parcel = fleet.next_parcel(actors, order, weights)
            began, age = time.perf_counter(), progress.updates - parcel.updates
            for message in parcel.warnings - told:
                warnings.warn(f"In an actor: {message}", stacklevel=1)
            told |= parcel.warnings
            steps = cloudpickle.loads(zstandard.decompress(parcel.content))
            if wants_errors:
                unit = as_network(player_of(run.policy)).units.deviation
                errors = first_errors(steps, run.config, run.actions) / unit
                for played, row in zip(steps, errors, strict=True):
                    played.transition = played.transition._replace(errors=row)
            for played in steps:
                yield played, life is not previous
                previous = life
                fleet.attend()
            run.wait()  # so that the time is whole, and no update touches the weights that are published next
            self._timings.append((len(steps) * run.n_envs, parcel.seconds, time.perf_counter() - began, age))

    def _actors(self) -> Actors:
        """Return the option `actors` in full. Returns and sequences end with their batch, so that is much longer."""
        config = self._run.config
        given: Any = config.actors
        given = with_count(self._actors_at_start, max(given, 1)) if isinstance(given, int) else given
        actors: Actors = check(Actors, "actors", {"count": given} if isinstance(given, int) else given)
        sequence = config.recurrent["length"] + config.recurrent["burn_in"] if config.recurrent else 0
        return actors | {"steps": actors["steps"] or max(32, 4 * config.n_steps, 2 * sequence)}


def rates(timings: Iterable[Timing], actors: int) -> dict[str, object]:
    """Return the steps per second that each side could take, if the other never made it wait."""
    transitions, playing, learning, age = map(fmean, zip(*timings, strict=True))
    played, learnt = round(actors * transitions / playing), round(transitions / learning)
    limit = "actors" if played <= learnt else "learner"
    return {"actors_fps": played, "learner_fps": learnt, "weights_age": round(age), "limit": limit}


def _count_step(normalizer: Any, played: Played) -> None:
    """Add an actor's step to the statistics of the learner's VecNormalize."""
    obs, returns = played.unnormalized
    normalizer.old_obs, normalizer.old_reward = obs, played.transition.rewards
    if normalizer.training:
        normalizer.ret_rms.update(returns)
        for key, statistics in by_key(normalizer.obs_rms).items() if normalizer.norm_obs else ():
            statistics.update(by_key(obs)[key])
