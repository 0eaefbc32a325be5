"""A model with its preprocessing, for a loop that has no wrappers."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.atari_wrappers import FireResetEnv, MaxAndSkipEnv
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from sb3_ndqn.config.values import OR_OFF, Count, Fraction, check
from sb3_ndqn.envs.vec_envs import layers_of, members_of
from sb3_ndqn.logged.tables.coding import Coding
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.spaces.checks import check_observation
from sb3_ndqn.spaces.masks import METHOD
from sb3_ndqn.spaces.observations import by_key, describe, from_keys
from sb3_ndqn.use.models import open_model
from sb3_ndqn.use.scoring import GreedyPolicy

_STARTING_ACTIONS = (1, 2)  # those of SB3's FireResetEnv


class Agent:
    """A trained model with its preprocessing, for a loop of your own on the env without any wrappers.

    Give `act` each observation as the env returns it. The agent resizes, normalises and stacks it as in training.
    For a model from `NDQN.from_data`, give it a dict with a value for each column, and it returns the action's name.

    :param model: A model, or its zip or run folder
    :param epsilon: Chance of a random action: by default 0.001 for Atari, and otherwise 0
    :param frame_skip: Calls for which an action is held, by default as in training. Pass 1 if your env skips frames.
    :param seed: Seeds the random actions
    :param env: The env that you will step, if you wrap or configure it yourself as in training. `act` then takes its
        observations, and asks its `action_masks` method if it has one. An env that does not fit the model is refused.
    :param trust: Whether to run any code that the zip holds or names, as in `NDQN.load`
    """

    def __init__(
        self,
        model: NDQN | str | Path,
        epsilon: float | None = None,
        frame_skip: int | None = None,
        seed: int | None = None,
        env: gym.Env | None = None,
        *,
        trust: bool = False,
    ) -> None:
        self.model = model if isinstance(model, NDQN) else open_model(model, trust=trust)
        self._policy = GreedyPolicy(self.model, check(Annotated[Fraction, OR_OFF], "epsilon", epsilon), seed)
        self._env = env
        provenance = self.model.training_run.provenance
        if env is None and provenance is not None and self.model.training_run.record.recipe is None:
            self._take_rows(provenance.coding)
        elif env is None:
            with closing(self.model.make_env()) as rebuilt:
                self._read_layers(rebuilt, stepped=members_of(rebuilt)[0].unwrapped)
        elif isinstance(env, gym.Env):
            self.model.training_run.record.update(self.model.env)
            self._read_layers(self.model.training_run.record.around(env), stepped=env)
        else:
            raise ValueError(
                f"An Agent acts in one Gymnasium env, and env is a {type(env).__name__}. Pass gym.make(...) with your "
                "wrappers, or for a vector env use model.predict."
            )
        self._skip: int = check(Annotated[Count, OR_OFF], "frame_skip", frame_skip) or self._trained_skip
        self._pools = self._trained_skip > 1 and self._skip > 1
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode. In Atari, a call after a lost life presses FIRE as training did."""
        self._calls, self._is_first = 0, True
        self._scripted = list(_STARTING_ACTIONS) if self._presses_fire else []

    def act(self, observation: Any, action_masks: ArrayLike | None = None) -> Any:
        """Choose the action for the env's next step.

        :param observation: One observation, as the env returned it
        :param action_masks: Which actions are legal, from the env's `action_masks()` or `info["action_mask"]`
        :return: An action to pass to `env.step`
        """
        frame = self._checked(observation)
        if self._calls % self._skip == 0:
            pooled = np.maximum(frame, self._previous) if self._pools and self._calls else frame
            self._action = self._scripted.pop(0) if self._scripted else self._decide(pooled, action_masks)
        self._calls += 1
        self._previous: Any = frame.copy() if self._pools else None
        return self._action

    def _decide(self, obs: Any, action_masks: ArrayLike | None) -> Any:
        for wrapper in self._observers:
            obs = wrapper.observation(obs)
        obs = from_keys({key: np.asarray(part)[None] for key, part in by_key(obs).items()})
        if self._normalizer is not None:
            obs = self._normalizer.normalize_obs(obs)
        if self._stack is not None:
            obs = self._stack.reset(obs) if self._is_first else self._stack.update(obs, np.zeros(1, bool), [{}])[0]
        if action_masks is None and self._env is not None and self._env.has_wrapper_attr(METHOD):
            action_masks = self._env.get_wrapper_attr(METHOD)()
        action = self._policy.act(obs, np.array([self._is_first]), action_masks)[0]
        self._is_first = False
        action = action.item() if isinstance(action, np.generic) else action
        for translator in reversed(self._translators):
            action = translator.action(action)
        return action

    def _checked(self, observation: Any) -> Any:
        space = self._raw_space
        if isinstance(space, gym.spaces.Box):
            if isinstance(observation, tuple) and isinstance(observation[-1], dict):
                raise ValueError("The agent takes an observation, not the (observation, info) that `reset` returns.")
            if np.shape(observation) != space.shape:
                raise ValueError(f"The agent takes one raw {describe(space)}. Got shape {np.shape(observation)}.")
            check_observation(np.asarray(observation), space)
            return np.asarray(observation, space.dtype)
        return observation

    def _take_rows(self, coding: Coding) -> None:
        """Take a table's rows in place of an env's observations, and answer with the names of its actions."""
        self._raw_space: gym.Space | None = None
        self._stack: StackedObservations | None = None
        self._normalizer: VecNormalize | None = None
        self._observers: list[Any] = [coding]
        self._translators: list[Any] = [coding]
        self._presses_fire, self._trained_skip = False, 1

    def _read_layers(self, env: VecEnv, stepped: gym.Env) -> None:
        """Take over the work of the wrappers between `env` and the env inside it that the user steps."""
        self._raw_space = stepped.observation_space
        self._stack = self._normalizer = None
        for layer in layers_of(env)[:-1]:
            if isinstance(layer, VecFrameStack) and self._stack is None and self._normalizer is None:
                self._stack = layer.stacked_obs
            elif isinstance(layer, VecNormalize):
                self._normalizer = layer
            else:
                _require_same_spaces(layer, layer.venv)
        layers = layers_of(members_of(env)[0])
        wrappers = layers[: layers.index(stepped)][::-1]  # innermost first
        self._observers = [wrapper for wrapper in wrappers if isinstance(wrapper, gym.ObservationWrapper)]
        self._translators = [wrapper for wrapper in wrappers if isinstance(wrapper, gym.ActionWrapper)]
        self._presses_fire = any(isinstance(wrapper, FireResetEnv) for wrapper in wrappers)
        self._trained_skip = next((wrapper._skip for wrapper in wrappers if isinstance(wrapper, MaxAndSkipEnv)), 1)
        for wrapper in wrappers:
            if wrapper not in self._translators and type(wrapper).step is not gym.ObservationWrapper.step:
                _require_same_spaces(wrapper, wrapper.env)


def _require_same_spaces(outer: gym.Env | VecEnv, inner: gym.Env | VecEnv) -> None:
    if (outer.observation_space, outer.action_space) != (inner.observation_space, inner.action_space):
        raise ValueError(
            f"Agent cannot repeat {type(outer).__name__} without the env. Pass the wrapped env as env=, or play on "
            "model.make_env()."
        )
