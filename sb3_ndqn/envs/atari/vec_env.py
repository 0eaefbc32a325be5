"""Atari without a stack of wrappers, as an SB3 VecEnv."""

import math
import time
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_ndqn.aliases import Info, Settings, StateDict
from sb3_ndqn.config.values import Count, Fraction, Group, Range, Whole, check
from sb3_ndqn.envs.adapters.episode_cap import Cap
from sb3_ndqn.envs.atari.group import AFTER_STEP, AT_START
from sb3_ndqn.envs.atari.ids import frame_limit, game_settings
from sb3_ndqn.envs.atari.pool import GamePool
from sb3_ndqn.envs.atari.rules import GameRules


class NativeAtariVecEnv(VecEnv):
    """A faster stand-in for SB3's `make_atari_env`, which plays the same games, bit for bit.

    It cannot render, and `reset` always starts new games.
    The arguments that are not listed here are those of `make_atari_env` and `AtariWrapper`.

    :param env_id: Any of ale-py's ids. Its own frame skip is ignored, so an action lasts `frame_skip` frames.
    :param frame_stack: Stack this many frames, channel-first. Without it, frames are [height, width, 1].
    :param env_kwargs: `mode`, `difficulty`, `repeat_action_probability`, `full_action_space`,
        `max_num_frames_per_episode`, or `max_episode_steps`, whose steps are frames
    :param episode_cap: The arguments of `EpisodeCap`, whose steps are frames here
    :param workers: How many further processes play a share of the games. By default there is a share for each of
        torch's threads. The games are the same for any number.
    :param parallel_batch: For a model with `parallel`, the transitions that it learns from per step of the vector env.
        The workers then get fewer games, as they share their cores with those updates.
    """

    def __init__(
        self,
        env_id: str,
        n_envs: int = 1,
        seed: int | None = None,
        monitor_dir: str | None = None,
        *,
        frame_stack: int | None = None,
        env_kwargs: Settings | None = None,
        episode_cap: dict[str, float] | None = None,
        workers: int | None = None,
        parallel_batch: int = 0,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int = 84,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        action_repeat_probability: float = 0.0,
    ) -> None:
        n_envs = check(Annotated[int, Range(1, 1024)], "n_envs", n_envs)
        size = check(Count, "screen_size", screen_size)
        cap = check(Annotated[Cap, Group()], "episode_cap", episode_cap or {})
        rules = GameRules(
            **game_settings(env_id, env_kwargs or {}),
            max_score=cap.get("score", math.inf),
            max_frames=min(cap.get("steps", math.inf), frame_limit(env_id, env_kwargs or {})),
            noop_max=check(Whole, "noop_max", noop_max),
            frame_skip=check(Count, "frame_skip", frame_skip),
            screen_size=size,
            terminal_on_life_loss=bool(terminal_on_life_loss),
            action_repeat_probability=check(Fraction, "action_repeat_probability", action_repeat_probability),
        )
        depth = 1 if frame_stack is None else check(Count, "frame_stack", frame_stack)
        workers = None if workers is None else check(Whole, "workers", workers)
        self._games = GamePool(rules, n_envs, workers, check(Whole, "parallel_batch", parallel_batch))
        self._clip_reward = clip_reward
        self.action_meanings = self._games.action_meanings()
        self._stacks = np.zeros((n_envs, depth, size, size), np.uint8)
        self._shape = (size, size, 1) if frame_stack is None else (depth, size, size)
        settings = rules._asdict() | {"n_envs": n_envs, "shape": self._shape}
        self._settings = {name: repr(value) for name, value in settings.items()}
        self.spec = gym.spec(env_id)
        self.render_mode = None
        actions = gym.spaces.Discrete(len(self.action_meanings))
        super().__init__(n_envs, gym.spaces.Box(0, 255, self._shape, np.uint8), actions)
        self.t_start = time.time()
        header: Settings = {"t_start": self.t_start, "env_id": env_id}
        self.results_writers = [
            ResultsWriter(str(Path(monitor_dir, f"{rank}.{Monitor.EXT}")), header)
            for rank in range(n_envs)
            if monitor_dir is not None
        ]
        self.seed(seed)

    def __getstate__(self) -> StateDict:
        """Leave out the Monitor files, which a copy of the env must not write."""
        return vars(self) | {"results_writers": []}

    def reset(self) -> np.ndarray:
        self._games.ask("new_games", self._seeds)
        self._answers()
        self._stacks = np.zeros_like(self._stacks)
        self._stacks[:, -1] = self._games.frames[:, AT_START]
        self._reset_seeds()
        return self._stacks.reshape(-1, *self._shape)

    def step_async(self, actions: np.ndarray) -> None:
        chosen = np.asarray(actions).reshape(self.num_envs).tolist()
        if not 0 <= min(chosen) <= max(chosen) < len(self.action_meanings):
            raise ValueError(f"The actions {chosen} are not all in {self.action_space}.")
        self._games.ask("step", chosen)

    def step_wait(self) -> VecEnvStepReturn:
        stacks = np.empty_like(self._stacks)  # callers keep the previous one
        stacks[:, :-1] = self._stacks[:, 1:]
        rewards, dones, infos = np.empty(self.num_envs, np.float32), np.empty(self.num_envs, bool), []
        outcomes = self._answers()
        stacks[:, -1] = self._games.frames[:, AFTER_STEP]
        for index, (reward, terminated, truncated, info) in enumerate(outcomes):
            rewards[index] = (reward > 0) - (reward < 0) if self._clip_reward else reward
            dones[index] = done = terminated or truncated
            info["TimeLimit.truncated"] = truncated and not terminated
            if done:
                info["terminal_observation"] = stacks[index].reshape(self._shape).copy()
                stacks[index] = 0
                stacks[index, -1] = self._games.frames[index, AT_START]
            infos.append(info)
        self._stacks = stacks
        return self._stacks.reshape(-1, *self._shape), rewards, dones, infos

    def state_dict(self) -> StateDict:
        self._games.ask("states")
        return {"settings": self._settings, "games": self._answers(), "stacks": self._stacks.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        for name, now in self._settings.items():
            if state["settings"][name] != now:
                raise ValueError(f"its {name} was {state['settings'][name]} and is now {now}")
        self._games.ask("prepare")  # clears any unread reply, which could block a request as long as the next
        self._answers()
        self._games.ask("load_states", state["games"])
        self._answers()
        self._stacks = state["stacks"].copy()

    def close(self) -> None:
        self._games.close()
        for writer in self.results_writers:
            writer.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[object]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"Native Atari has no Python envs on which to set {attr_name}. Use make_atari_env.")

    def env_method(self, method_name: str, *_: object, indices: VecEnvIndices = None, **__: object) -> list[object]:
        if method_name != "get_action_meanings":
            raise AttributeError(f"Native Atari has no Python envs on which to call {method_name}. Use make_atari_env.")
        return self.get_attr("action_meanings", indices)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Pass for a Monitor, whose job this env does, as SB3's evaluation counts whole games only under one."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _answers(self) -> list[Any]:
        """Wait for each game's answer to the latest request, and record the games that have ended meanwhile."""
        answers, finished = self._games.answers()
        for index, row in finished:
            self._record(index, row)
        return answers

    def _record(self, index: int, row: Info) -> None:
        row["t"] = round(time.time() - self.t_start, 6)
        if self.results_writers:
            self.results_writers[index].write_row(row)
