"""What a model knows of the env that it was trained on."""

import json
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_ndqn.common.aliases import StateDict
from sb3_ndqn.common.layout import Layout, Node
from sb3_ndqn.common.spaces import by_key
from sb3_ndqn.envs import recipe as recipes
from sb3_ndqn.envs.plain_spaces import layout_of, plain


class EnvRecord:
    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.recipe: recipes.Recipe | None = None
        self.origin: recipes.Recipe | None = None  # what is known of an env that has no recipe
        self.normalization: StateDict | None = None
        self.layout: Layout | None = None
        self._spaces = observation_space, action_space

    @property
    def layout_data(self) -> Node | None:
        return None if self.layout is None else self.layout.data

    @layout_data.setter
    def layout_data(self, data: Node | None) -> None:
        self.layout = None if data is None else Layout(data)

    def as_the_model_takes(self, obs: Any) -> Any:
        """From an observation, or a batch, as the env gives it."""
        return obs if self.layout is None else self.layout(obs)

    def read_layout(self, env: VecEnv) -> None:
        """Unlike `update`, it asks the env's workers, so it must not wait until a save: they may be gone by then."""
        self.layout = layout_of(env) or self.layout

    def update(self, env: VecEnv | None) -> None:
        """A loaded model keeps its recipe if it trains on under wrappers that cannot be told from outside."""
        if env is not None:
            if recipe := recipes.recipe_of(env):
                self.recipe = recipes.keeping_types(recipes.with_packages_of(self.recipe, recipe))
            origin = None if self.recipe else recipes.origin_of(env)
            self.origin = recipes.keeping_types(_storable(origin)) if origin else None
            self.normalization = recipes.normalization_of(unwrap_vec_normalize(env))

    def require_no_normalization(self, method: str) -> None:
        """For a method that is given raw observations, on a model that has no VecNormalize at hand."""
        if self.normalization is not None:
            raise ValueError(
                f"This model was trained under VecNormalize, so {method} would teach it other units. Load it with its "
                "normalised env, and train it with learn or add_data. A model with autoscale needs no VecNormalize."
            )

    @property
    def is_atari(self) -> bool:
        if self.recipe is None:
            return False
        recipes.import_packages(self.recipe)
        return recipes.is_atari(self.recipe["env_id"])

    def make_env(
        self,
        n_envs: int,
        seed: int | None,
        vec_env_cls: recipes.VecEnvClass | None = None,
        cap: dict[str, float] | None = None,
        /,
        **env_kwargs: object,
    ) -> VecEnv:
        if self.recipe is None:
            raise ValueError(
                "This model does not record its env, as it was not trained by the Zoo or on a plain registered env. "
                f"Build the env yourself, and give it to Agent as env=. {self._advice()}"
            )
        env = recipes.build_env(self.recipe, self.normalization, n_envs, seed, vec_env_cls, cap, **env_kwargs)
        try:
            self._require_fit(env)
        except ValueError:
            env.close()
            raise
        return env

    def around(self, env: gym.Env) -> VecEnv:
        """A user's env under the model's normalisation and frame stack. It is neither reset nor stepped."""
        frames = (self.recipe or self.origin or {}).get("frame_stack")
        vector: VecEnv = DummyVecEnv([lambda: plain(env)])
        if all(isinstance(part, spaces.Box) for part in by_key(vector.observation_space).values()) or not frames:
            vector = recipes.normalized_and_stacked(vector, self.normalization, frames)
        self._require_fit(vector)
        return vector

    def _require_fit(self, env: VecEnv) -> None:
        advice = f"Use the env, and the wrappers, that it was trained with. {self._advice()}"
        recipes.require_fit(env, *self._spaces, advice)
        if self.layout and (layout := layout_of(env)) and layout.fields != self.layout.fields:
            raise ValueError(f"This env's observations have other ranges or shapes than the model's. {advice}")

    def _advice(self) -> str:
        if self.origin is None or "env_id" not in self.origin:
            return "The ndqn command takes its id with --env, arguments with --env-kwarg, and wrappers with --wrapper."
        wrappers = "".join(f" --wrapper {path}" for path in self.origin.get("wrappers", ()))
        return f"For the ndqn command, that is: --env {self.origin['env_id']}{wrappers}"


def _storable(origin: recipes.Recipe) -> recipes.Recipe:
    """Without arguments that are objects, as a zip that pickled those would not open without their modules."""
    try:
        json.dumps(origin)
    except (TypeError, ValueError):
        return origin | {"env_kwargs": {}}
    return origin
