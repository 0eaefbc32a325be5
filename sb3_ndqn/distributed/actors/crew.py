"""Putting actors to work for a Run, and refusing what they cannot work with."""

from typing import Any

from stable_baselines3.common.vec_env import SubprocVecEnv, is_vecenv_wrapped

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.distributed.actors.env_calls import EnvCalls
from sb3_ndqn.distributed.actors.source import ActorSource
from sb3_ndqn.distributed.ray_nodes import require_ray
from sb3_ndqn.envs.adapters.gym_vector import GymVecEnv
from sb3_ndqn.envs.adapters.spaces_only import is_spaces_only
from sb3_ndqn.envs.exploration.bonus_wrappers import VecBonus
from sb3_ndqn.envs.games.self_play import self_play_envs
from sb3_ndqn.envs.source import Source
from sb3_ndqn.envs.state.copying import copy_of
from sb3_ndqn.envs.vec_source import VecEnvSource
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.run.run import Run


class RayCrew:
    """The Run's Crew. Between two calls of `learn` it has no processes, and only notes what is done to the env."""

    def __init__(self) -> None:
        self.is_at_work = False
        self._calls: Any = None
        self._has_source = False

    def watch(self, run: Run) -> None:
        if run.config.actors and run.env is not None and (self._calls is None or self._calls.env is not run.env):
            self._calls = EnvCalls(run.env)
            self._env_copy = b""

    def begin(self, run: Run) -> None:
        if not run.config.actors:
            return
        self.watch(run)
        self._calls_before_learn = self._calls.count  # a program that resumes makes these again
        try:
            self._env_copy, is_whole = copy_of(self._calls.env)
            if is_whole:
                self._calls.by_name.clear()
        except ValueError:
            if not self._env_copy:  # the earlier copy stands, if a reset has since opened what cannot be copied
                raise
        self.is_at_work = True
        run.until_learn_ends.callback(self._end, run)

    def source(self, run: Run, local: VecEnvSource) -> Source:
        if not self.is_at_work:
            return local
        if self._has_source:
            raise ValueError("With actors, the env cannot be replaced during `learn`. Call set_env between two calls.")
        self._has_source = True
        return ActorSource(run, local, self._env_copy, self._calls)

    def state_dict(self) -> StateDict:
        return {"env_calls": self._calls.after(self._calls_before_learn) if self.is_at_work else []}

    def load_state_dict(self, state: StateDict) -> None:
        for name, call in state["env_calls"] if self.is_at_work else ():  # actors get the env as it was built
            self._calls.note(name, call)

    def _end(self, run: Run) -> None:
        """Have the next call of `learn` reset the env, as the actors' episodes end with them."""
        self.is_at_work = self._has_source = False
        run.disconnect()
        run.progress.obs = None


def require_fit_for_actors(run: Run, overrides_acting: bool) -> None:
    config, env, buffer = run.config, run.env, run.replay_buffer
    if not config.actors or env is None:
        return
    require_ray("actors")
    base, has_own_buffer = env.unwrapped, not isinstance(buffer, CompressedReplayBuffer)
    conflicts = {
        "SubprocVecEnv, as each actor is a process already. Use DummyVecEnv": isinstance(base, SubprocVecEnv),
        "a vector env of Gymnasium's. Give a single env, or SB3's DummyVecEnv": isinstance(base, GymVecEnv),
        "self-play, whose opponents live in this process. Give the env a fixed opponent": self_play_envs(env),
        "from_spaces, act or observe, which have no env to copy. Give an env": is_spaces_only(env),
        f"the replay_buffer_class {type(buffer).__name__}, which would mix the actors' steps. Drop it": has_own_buffer,
        "your own predict, sample or _sample_action, which they would pass over. Drop it": overrides_acting,
        "a bonus wrapper, which would count each actor apart. Use the option bonus": is_vecenv_wrapped(env, VecBonus),
        "exploration='lll', whose counts actors lack. Use bonus='e_values'": config.exploration["kind"] == "lll",
    }
    for conflict, holds in conflicts.items():
        if holds:
            raise ValueError(f"actors cannot be used with {conflict}, or set actors=0.")
