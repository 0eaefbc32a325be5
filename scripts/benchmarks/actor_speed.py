"""How collecting grows with the number of actors, and what a transition costs the learner."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import torch as th
import yaml
from common import PONG, report
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_ndqn import NDQN
from sb3_ndqn.envs import NativeAtariVecEnv
from sb3_ndqn.zoo.config import SHIPPED

WAIT = 0.02
SECONDS_TO_SETTLE, SECONDS_TIMED = 2, 12
STEPS_PER_UPDATE = 16


class Waiting(gym.Wrapper):
    """Its waits are log-normal, with the mean `WAIT`."""

    def __init__(self, sigma: float) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.sigma = sigma

    def step(self, action: Any) -> Any:
        time.sleep(WAIT * self.np_random.lognormal(-(self.sigma**2) / 2, self.sigma))
        return self.env.step(action)


class Stopwatch(BaseCallback):
    """It starts once every actor has sent steps and the updates have begun."""

    model: NDQN

    def __init__(self, actors: int) -> None:
        super().__init__()
        self.absent = set(range(actors))
        self.starts_at: float | None = None
        self.start: tuple[float, int] | None = None
        self.figures: dict[str, Any] = {}

    def _on_step(self) -> bool:
        now, model = time.perf_counter(), self.model
        self.absent.discard(self.locals["infos"][0].get("ndqn_actor", {}).get("number"))
        if self.starts_at is None and not self.absent and (model._n_updates or not model.gradient_steps):
            self.starts_at = now + SECONDS_TO_SETTLE
        if self.start is None and self.starts_at is not None and now > self.starts_at:
            self.start = now, self.num_timesteps
        if self.start is None or now < self.start[0] + SECONDS_TIMED:
            return True
        assert model._source is not None
        model._source.log(self.logger)
        self.figures = self.logger.name_to_value | {"fps": (self.num_timesteps - self.start[1]) / (now - self.start[0])}
        return False


def timed(model: NDQN) -> dict[str, Any]:
    assert isinstance(model.actors, int) and model.env is not None
    model.learn(10**9, stopwatch := Stopwatch(model.actors), log_interval=0)
    model.env.close()
    return stopwatch.figures


def collecting(sigma: float, count: int, on_actors: bool) -> dict[str, Any]:
    if on_actors:
        model = NDQN("MlpPolicy", Waiting(sigma), actors=count, train_freq=STEPS_PER_UPDATE, epsilon=0.05, seed=0)
    else:
        env = make_vec_env(partial(Waiting, sigma), count, vec_env_cls=SubprocVecEnv)
        model = NDQN("MlpPolicy", env, train_freq=STEPS_PER_UPDATE // count, epsilon=0.05, seed=0)
    envs = f"{count} {'actors' if on_actors else 'in SubprocVecEnv'}"
    return {"waits": "varied" if sigma else "even", "envs": envs, "steps per second": round(timed(model)["fps"], 1)}


def pong(**changes: Any) -> NDQN:
    entry = yaml.safe_load((SHIPPED / "ndqn.yml").read_text())[PONG]
    env = NativeAtariVecEnv(PONG, entry["n_envs"], frame_stack=entry["frame_stack"])
    not_of_the_model = {"env_wrapper", "frame_stack", "native_atari", "n_envs", "n_timesteps", "stop_when_solved"}
    settings = {key: value for key, value in entry.items() if key not in not_of_the_model}
    settings.update(parallel=False, epsilon=0.05, **changes)
    return NDQN(env=env, **settings)


def cart_pole(n_envs: int, **changes: Any) -> NDQN:
    return NDQN("MlpPolicy", make_vec_env("CartPole-v1", n_envs), epsilon=0.05, **changes)


def costs(name: str, build: Callable[..., NDQN]) -> dict[str, Any]:
    """With one actor, so that each side has a core."""
    idle, training = (timed(build(actors=1, gradient_steps=count)) for count in (0, 1))
    rates = {
        "actor": training["actors/actors_fps"],
        "learner, without updates": idle["actors/learner_fps"],
        "learner, with them": training["actors/learner_fps"],
    }
    return {"µs per transition": name} | {side: round(1e6 / rate) for side, rate in rates.items()}


if __name__ == "__main__":
    th.set_num_threads(1)
    cases = [(0, count, True) for count in (1, 4, 16)]
    cases += [(1, count, on_actors) for count in (4, 16) for on_actors in (True, False)]
    report("actor_speed", [collecting(*case) for case in cases])
    builders = {"CartPole, 1 env": partial(cart_pole, 1), "CartPole, 8 envs": partial(cart_pole, 8), "Pong": pong}
    report("actor_costs", [costs(name, build) for name, build in builders.items()])  # type: ignore[arg-type]
