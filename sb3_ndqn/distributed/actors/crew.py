"""Putting actors to work for a Run."""

from collections.abc import Mapping
from functools import partial
from typing import cast

import numpy as np

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.config.kinds import Actors, with_count
from sb3_ndqn.config.options import Config
from sb3_ndqn.config.values import check
from sb3_ndqn.distributed.actors.original import Original
from sb3_ndqn.distributed.actors.preparing import blueprint_for
from sb3_ndqn.distributed.actors.source import ActorSource, Demand
from sb3_ndqn.envs.source import Source
from sb3_ndqn.envs.vec_source import VecEnvSource
from sb3_ndqn.networks.torch_private import player_of
from sb3_ndqn.run.run import Run


class RayCrew:
    """The Run's Crew. Between two calls of `learn` it has no processes, and only notes what is done to the env."""

    def __init__(self) -> None:
        self.is_at_work = False
        self._original: Original | None = None
        self._has_source = False

    def watch(self, run: Run) -> None:
        is_new = self._original is None or self._original.env is not run.env
        if run.config.actors and run.env is not None and is_new:
            self._original = Original(run.env)

    def begin(self, run: Run) -> None:
        if run.config.actors:
            self.watch(run)
            cast(Original, self._original).copy_again()  # before the reset, which may open what cannot be copied
            self.is_at_work = True
            run.until_learn_ends.callback(self._end, run)

    def source(self, run: Run, local: VecEnvSource) -> Source:
        if not self.is_at_work:
            return local
        if self._has_source:
            raise ValueError("With actors, the env cannot be replaced during `learn`. Call set_env between two calls.")
        self._has_source = True
        original = cast(Original, self._original)
        if run.backend == "native":  # or each actor on this machine would compile the kernels
            run.trainer.learner.acting_values(run.progress.obs, np.random.default_rng(0))
        blueprint = partial(blueprint_for, run.config, original.copy)
        demand = partial(_demand, run, run.config.actors)
        source = ActorSource(local, original, run.masks, blueprint, demand, run.while_waiting)
        run.until_learn_ends.callback(source.close)
        return source

    def state_dict(self) -> StateDict:
        return {"env_calls": cast(Original, self._original).calls_of_run() if self.is_at_work else []}

    def load_state_dict(self, state: StateDict) -> None:
        for name, call in state["env_calls"] if self.is_at_work else ():  # actors get the env as it was built
            cast(Original, self._original).note_call(name, call)

    def _end(self, run: Run) -> None:
        """The actors' episodes end with them, so the next call of `learn` resets the env."""
        self.is_at_work = self._has_source = False
        run.disconnect()
        run.progress.obs = None


def _demand(run: Run, at_start: object) -> Demand:
    run.wait()
    progress = run.progress
    epsilon = 1.0 if progress.steps < run.warm_up else progress.epsilon
    return Demand(
        _actors_of(run.config, at_start), epsilon, run.returns, player_of(run.policy), progress.updates, run.actor.rng
    )


def _actors_of(config: Config, at_start: object) -> Actors:
    """Return the option `actors` in full. Returns and sequences are cut where a batch ends, so it is much longer."""
    given: object = config.actors
    given = with_count(at_start, max(given, 1)) if isinstance(given, int) else given
    actors: Actors = check(Actors, "actors", given if isinstance(given, Mapping) else {"count": given})
    sequence = config.recurrent["length"] + config.recurrent["burn_in"] if config.recurrent else 0
    return actors | {"steps": actors["steps"] or max(32, 4 * config.n_steps, 2 * sequence)}
