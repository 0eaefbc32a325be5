"""What a model knows of the env that it was trained on."""

import math
from typing import Any

import gymnasium as gym
import yaml
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.encoding.gate import Gate
from sb3_ndqn.envs.adapters.plain_spaces import layout_of, plain
from sb3_ndqn.envs.recipes import recipe as recipes
from sb3_ndqn.envs.recipes.saved_recipe import admit_recipe, import_saved_packages
from sb3_ndqn.spaces.layout import Layout, Node
from sb3_ndqn.spaces.observations import by_key

_SAVED = ("recipe", "origin", "layout_data", "normalization")
_ID_KEYS = ("env_id", "gym_packages")


class EnvRecord:
    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.recipe: recipes.Recipe | None = None
        self.origin: recipes.Recipe | None = None  # what is known of an env that has no recipe
        self.normalization: StateDict | None = None
        self.layout: Layout | None = None
        self._spaces = observation_space, action_space
        self._gate: Gate | None = None  # of the file that the model came from
        self._is_from_file = False  # the recipe, and not only its packages

    def state_dict(self) -> StateDict:
        return {name: getattr(self, name) for name in _SAVED}

    def load_state_dict(self, state: StateDict) -> None:
        for name in _SAVED:
            setattr(self, name, state[name])

    def came_from(self, gate: Gate) -> None:
        """Note that the record is a file's, so that what it names is checked before an env is built."""
        self._gate, self._is_from_file = gate, True

    def admitted(self, recipe: recipes.Recipe) -> recipes.Recipe:
        """Make the recipe or the origin fit to build an env from, and import its packages."""
        if self._gate is None:
            return recipe
        import_saved_packages(recipe, self._gate)
        return admit_recipe(recipe, self._gate) if self._is_from_file else recipe

    def replace_recipe(self, recipe: recipes.Recipe) -> None:
        """Take a recipe whose wrappers and arguments are the user's own, or have been admitted."""
        self.recipe, self._is_from_file = recipe, False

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
            statistics = recipes.wrapper_statistics_of(env)
            if recipe := recipes.recipe_of(env):
                self.replace_recipe(recipes.with_packages_of(self.recipe, recipe) | statistics)
            origin = None if self.recipe else recipes.origin_of(env)
            self.origin = _storable(origin) | statistics if origin else None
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
        recipes.import_packages(self.admitted({key: self.recipe[key] for key in _ID_KEYS if key in self.recipe}))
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
                f"Build the env yourself, and give it to Agent as env=. {self.advice()}"
            )
        recipe = self.admitted(self.recipe)
        env = recipes.build_env(recipe, self.normalization, n_envs, seed, vec_env_cls, cap, **env_kwargs)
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
        advice = f"Use the env, and the wrappers, that it was trained with. {self.advice()}"
        recipes.require_fit(env, *self._spaces, advice)
        if self.layout and (layout := layout_of(env)) and layout.fields != self.layout.fields:
            raise ValueError(f"This env's observations have other ranges or shapes than the model's. {advice}")

    def advice(self) -> str:
        """Say how to describe the env to the ndqn command."""
        if self.origin is None or "env_id" not in self.origin:
            return "The ndqn command takes its id with --env, arguments with --env-kwarg, and wrappers with --wrapper."
        wrappers = "".join(f" --wrapper {_as_flag(each)}" for each in self.origin.get("wrappers", ()))
        return f"For the ndqn command, that is: --env {self.origin['env_id']}{wrappers}"


class _FlagDumper(yaml.SafeDumper):
    """Writes a tuple with the tag by which `parse_yaml` knows one."""


_FlagDumper.add_representer(tuple, lambda dumper, value: dumper.represent_scalar("!tuple", repr(value)))


def _as_flag(wrapper: str | Settings) -> str:
    """The value of `--wrapper`, quoted for the shell."""
    if not isinstance(wrapper, dict):
        return wrapper
    text = yaml.dump(wrapper, Dumper=_FlagDumper, default_flow_style=True, sort_keys=False, width=math.inf)
    return f'"{text.strip()[1:-1]}"'


def _storable(origin: recipes.Recipe) -> recipes.Recipe:
    """Leave out arguments that are objects, which only a pickle could hold and no command line could give."""
    kept: recipes.Recipe = origin | ({} if _is_plain(origin.get("env_kwargs")) else {"env_kwargs": {}})
    if "wrappers" in origin:
        kept["wrappers"] = [each if _is_plain(each) else next(iter(each)) for each in origin["wrappers"]]
    return kept


def _is_plain(value: object) -> bool:
    try:
        yaml.safe_dump(value)
    except yaml.YAMLError:
        return False
    return True
