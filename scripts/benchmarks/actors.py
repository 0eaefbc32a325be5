"""How collecting grows with the number of actors, and what a transition costs each side."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import gymnasium as gym
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.atari_envs import pong_entry_model
from benchmarks.settings import CARTPOLE
from benchmarks.tables import Row, print_table
from sb3_ndqn import NDQN

WAIT = 0.02
SECONDS_TO_SETTLE = 2
STEPS_PER_UPDATE = 16


class Waiting(gym.Wrapper):
    """A CartPole that waits at each step. The waits are log-normal, with the mean `WAIT`."""

    def __init__(self, sigma: float) -> None:
        super().__init__(gym.make(CARTPOLE))
        self.sigma = sigma

    def step(self, action: Any) -> Any:
        time.sleep(WAIT * self.np_random.lognormal(-(self.sigma**2) / 2, self.sigma))
        return self.env.step(action)


class LatestLog(KVWriter):
    def write(self, key_values: dict[str, Any], key_excluded: Any, step: int = 0) -> None:
        self.values = dict(key_values)


class TimedWindow(BaseCallback):
    """Counts steps for a time, from shortly after every actor has sent some and the warm-up is over. It then stops."""

    model: NDQN

    def __init__(self, actors: int, duration: float) -> None:
        super().__init__()
        self.absent = set(range(actors))
        self.duration = duration
        self.start = float("inf")
        self.steps = 0

    def _on_step(self) -> bool:
        now = time.perf_counter()
        self.absent.discard(self.locals["infos"][0].get("ndqn_actor", {}).get("number"))
        if not self.absent and self.num_timesteps > self.model.learning_starts:
            self.start = min(self.start, now + SECONDS_TO_SETTLE)
        if now > self.start + self.duration:
            self.model.dump_logs()  # while the actors are at work
            return False
        if now > self.start:
            self.steps += self.model.n_envs
        return True


def timed(model: Any, actors: int, duration: float) -> Row:
    """Return the model's log at the end of the window, with the window's steps per second as `rate`."""
    log, window = LatestLog(), TimedWindow(actors, duration)
    model.set_logger(Logger(None, [log]))
    model.learn(10**9, window, log_interval=0)
    model.get_env().close()
    return log.values | {"rate": window.steps / duration}


def collecting(count: int, duration: float) -> Row:
    def rate_on_actors(sigma: float) -> int:
        model = NDQN("MlpPolicy", Waiting(sigma), actors=count, train_freq=STEPS_PER_UPDATE, epsilon=0.05, seed=0)
        return round(timed(model, count, duration)["rate"])

    row = {"envs": count, "actors, even waits": rate_on_actors(0), "actors, varied waits": rate_on_actors(1)}
    env = make_vec_env(partial(Waiting, 1), count, vec_env_cls=SubprocVecEnv)
    model = NDQN("MlpPolicy", env, train_freq=STEPS_PER_UPDATE // count, epsilon=0.05, seed=0)
    return row | {"SubprocVecEnv, varied waits": round(timed(model, 0, duration)["rate"])}


def cartpole_model(n_envs: int, **options: Any) -> NDQN:
    return NDQN("MlpPolicy", make_vec_env(CARTPOLE, n_envs), **options)


QUICK_ENVS: dict[str, Callable[..., NDQN]] = {
    "cartpole-1": partial(cartpole_model, 1),
    "cartpole-8": partial(cartpole_model, 8),
    "pong-8": pong_entry_model,
}


def costs(name: str, duration: float) -> Row:
    """There is one actor, so that each side has a core."""
    build = partial(QUICK_ENVS[name], actors=1, epsilon=0.05)
    idle, training = (timed(build(gradient_steps=count), 1, duration) for count in (0, 1))
    rates = {
        "the actor": training["actors/actors_fps"],
        "the learner, without updates": idle["actors/learner_fps"],
        "the learner, with them": training["actors/learner_fps"],
    }
    return {"µs per transition": name} | {side: round(1e6 / rate) for side, rate in rates.items()}


@click.command()
@click.option("--count", "counts", type=click.IntRange(1, STEPS_PER_UPDATE), multiple=True, default=[1, 4, 16])
@click.option("--cost", "names", type=click.Choice(list(QUICK_ENVS)), multiple=True, default=list(QUICK_ENVS))
@click.option("--seconds", "duration", type=click.FloatRange(0.1), default=12, help="How long each run is timed.")
def actors(counts: list[int], names: list[str], duration: float) -> None:
    """Steps per second with actors on a slow env, and each side's cost."""
    th.set_num_threads(1)
    cartpole_model(1).learn(200)  # so that no timed window waits for the kernels to compile
    print_table([collecting(count, duration) for count in counts])
    print_table([costs(name, duration) for name in names])
