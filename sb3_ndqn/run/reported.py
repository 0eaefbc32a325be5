"""The Source of the user's own loop, whose steps are reported to it and not played by it."""

import time
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.envs.source import Outcome, Source
from sb3_ndqn.envs.vec_envs import final_observations
from sb3_ndqn.run.play import Choice
from sb3_ndqn.run.run import Run
from sb3_ndqn.spaces.fitting import checked_copy, fields_of, parts_of
from sb3_ndqn.spaces.observations import Observation, by_key
from sb3_ndqn.transition import Transition

_REWARD = spaces.Box(-np.inf, np.inf, (), np.float32)
_FLAG = spaces.Discrete(2)


class ReportedSource(Source):
    """Checks what the user reports, and gives it the form of a vector env's step. The `read` methods change nothing."""

    stores_raw = False
    _obs: Observation | None  # where the episode stands, if one is under way

    def __init__(self, env: VecEnv, run: Run) -> None:
        self.env = env
        self.legal: np.ndarray | None = None  # the actions that were allowed at the latest `act`
        self.next_legal: np.ndarray | None = None  # and those where that action led
        self._actions = run.actions
        self._masks = run.masks
        self._record = run.record
        self._started = time.time()
        self.end_episode()

    def read_obs(self, observation: object, name: str) -> Observation:
        """Return a copy of the observation as a batch of one, or raise a ValueError that calls it `name`."""
        return _as_batch(self.env.observation_space, self._record.as_the_model_takes(observation), name)

    def read_mask(self, obs: Observation, given: ArrayLike | None) -> np.ndarray | None:
        """Return the legal actions, or None if the user gave no mask and the observation holds none."""
        if given is not None:
            return self._masks.legal(given, 1)
        return self._masks.in_observations(obs, 1) if self._masks.has_key else None

    def read_action(self, action: object) -> Choice:
        if (index := self._actions.index_of(action)) is None:
            raise ValueError(f"action must lie in {self._actions.space}. Got {action!r:.100}.")
        indices = np.array([index])
        if self.legal is not None and not self._actions.are_legal(self.legal, indices)[0]:
            raise ValueError(f"The action {action} is illegal under the mask that act was given.")
        flat = self._actions.from_index(indices)
        return Choice(self._actions.decode(flat), flat)

    @property
    def is_in_episode(self) -> bool:
        return self._obs is not None

    def stands_at(self, obs: Observation) -> bool:
        """Tell whether an episode is under way, and has come to this observation."""
        return self._obs is not None and all(map(np.array_equal, by_key(self._obs).values(), by_key(obs).values()))

    def begin_episode(self, obs: Observation) -> None:
        self.end_episode()
        self._obs = deepcopy(obs)

    def end_episode(self) -> None:
        self._obs = None
        self._score = 0.0
        self._length = 0

    def report(self, obs: Observation, reward: float, terminated: bool, truncated: bool) -> Outcome:
        """Take a step to `obs`. At an episode's end it also stands in for the next one's first, which is not known."""
        self._obs = deepcopy(obs)
        self._score += reward
        self._length += 1
        info: Info = {"TimeLimit.truncated": truncated and not terminated}
        if terminated or truncated:
            seconds = time.time() - self._started
            info["episode"] = {"r": round(self._score, 6), "l": self._length, "t": round(seconds, 6)}
            last = self._obs
            info["terminal_observation"] = {key: last[key][0] for key in last} if isinstance(last, dict) else last[0]
            self.end_episode()
        return Outcome(obs, np.array([reward], np.float32), np.array([terminated or truncated]), [info])

    def masks(self, obs: Observation) -> np.ndarray | None:
        return self.legal

    def step(self, actions: np.ndarray) -> Outcome:
        return Outcome(*self.env.step(actions))  # type: ignore[arg-type]  # which says that there is no env to play

    def collect(
        self, obs: Observation, actions: np.ndarray, outcome: Outcome, step: int
    ) -> tuple[Transition, Observation]:
        arrived, rewards, dones, infos = outcome
        masks = () if self.legal is None else (self.legal, self.next_legal)
        next_obs = final_observations(arrived, dones, infos)
        return Transition(obs, actions, rewards, next_obs, dones, infos, *masks), arrived

    def state_dict(self) -> StateDict:
        return {"obs": self._obs, "score": self._score, "length": self._length}

    def load_state_dict(self, state: StateDict) -> None:
        self._obs, self._score, self._length = state["obs"], state["score"], state["length"]


def read_reward(reward: object) -> float:
    _as_batch(_REWARD, reward, "reward")
    return float(np.asarray(reward).item())


def read_flag(flag: object, name: str) -> bool:
    if isinstance(flag, bool | np.bool_):
        return bool(flag)
    try:
        return bool(_as_batch(_FLAG, flag, name)[0])
    except ValueError:
        raise ValueError(f"{name} must be True or False. Got {flag!r:.100}.") from None


def _as_batch(space: spaces.Space, value: Any, name: str) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _as_batch(part, each, f"{name}[{key!r}]") for key, part, each in parts_of(space, value, name)}
    shape = space.shape or ()
    if len(shape) == 3 and is_image_space(space) and shape != np.shape(value) == (*shape[1:], shape[0]):
        value = np.moveaxis(value, 2, 0)  # the model takes images with their channels first
    return checked_copy(next(fields_of(space, value, name)))[None]
