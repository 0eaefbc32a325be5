"""What a model knows of the env that it was trained on."""

import copy
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, unwrap_vec_normalize

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.encoding.gate import Gate, Kinds, RefusedError
from sb3_ndqn.encoding.references import present_path
from sb3_ndqn.envs.adapters.plain_spaces import layout_of, plain
from sb3_ndqn.envs.recipes import recipe as recipes
from sb3_ndqn.envs.recipes.origin import command_flags, origin_of, storable, with_packages_of
from sb3_ndqn.envs.vec_envs import members_of
from sb3_ndqn.spaces.layout import Layout
from sb3_ndqn.spaces.observations import by_key, describe

_ID_KEYS = ("env_id", "gym_packages")
_WRAPPER_KINDS: dict[str, Kinds] = {"env_wrapper": (gym.Wrapper,), "vec_env_wrapper": (VecEnvWrapper,)}
_REMEDY = "custom_objects cannot replace that, so build the env yourself, for predict or Agent(model, env=env)."


class EnvRecord:
    """The recipe of the training env or what is known of it, and how its observations reach the network."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.recipe: recipes.Recipe | None = None
        self.origin: recipes.Recipe | None = None  # what is known of an env that has no recipe
        self.normalization: StateDict | None = None
        self.layout: Layout | None = None
        self._observation_space = observation_space
        self._action_space = action_space
        self._gate: Gate | None = None  # of the file that the model came from
        self._is_from_file = False  # whether the whole recipe is that file's, or only its packages

    def state_dict(self) -> StateDict:
        state = {"recipe": self.recipe, "origin": self.origin, "normalization": self.normalization}
        return state | {"layout_data": self.layout and self.layout.data}

    def load_state_dict(self, state: StateDict) -> None:
        self.recipe, self.origin = state["recipe"], state["origin"]
        self.layout = state["layout_data"] and Layout(state["layout_data"])
        self.normalization = state["normalization"]

    def came_from(self, gate: Gate) -> None:
        """Note that the record is a file's, so that what it names is checked before an env is built."""
        self._gate, self._is_from_file = gate, True

    def admitted(self, recipe: recipes.Recipe) -> recipes.Recipe:
        """Import the packages of a recipe or an origin, and pass what a file named in it through that file's gate."""
        if self._gate is None:
            return recipe
        admitted = dict(recipe)
        for key, value in sorted(recipe.items(), key=lambda item: item[0] != "gym_packages"):  # which define classes
            try:
                for package in value if key == "gym_packages" else ():
                    self._gate.import_module(str(package))
                if self._is_from_file:
                    admitted[key] = _admit(value, self._gate, _WRAPPER_KINDS.get(key, ()))
            except RefusedError as error:
                raise self._gate.explained(error, f"the {key} of its env", _REMEDY) from error
        return admitted

    def replace_recipe(self, recipe: recipes.Recipe) -> None:
        """Take a recipe whose wrappers and arguments are the user's own, or have been admitted."""
        self.recipe, self._is_from_file = recipe, False

    def as_the_model_takes(self, obs: Any) -> Any:
        """Convert an observation, or a batch, from the form in which the env gives it."""
        return obs if self.layout is None else self.layout(obs)

    def read_layout(self, env: VecEnv) -> None:
        """Ask the env for its layout. That cannot wait for `update` at a save, when its workers may be gone."""
        self.layout = layout_of(env) or self.layout

    def update(self, env: VecEnv | None) -> None:
        """Record the env. A loaded model keeps its recipe if it trains on under wrappers that cannot be told."""
        if env is None:
            return
        normalizers = [each for member in members_of(env)[:1] for each in recipes.normalizers_in(member)]
        statistics = [copy.deepcopy(vars(each.obs_rms)) for each in normalizers]
        learnt = {"wrapper_statistics": statistics} if statistics else {}
        origin = origin_of(env)
        if zoos_recipe := vars(env.unwrapped).get("ndqn_recipe"):
            self.replace_recipe(with_packages_of(self.recipe, zoos_recipe) | learnt)
        elif "env_id" in origin and "wrappers" not in origin:
            self.replace_recipe(with_packages_of(self.recipe, origin) | learnt)
        self.origin = storable(origin) | learnt if origin and not self.recipe else None
        self.normalization = recipes.normalization_of(unwrap_vec_normalize(env))

    def require_no_normalization(self, method: str) -> None:
        """Refuse a method that takes raw observations, if the model needs a VecNormalize and has none at hand."""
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
        arguments: Settings = {"n_envs": n_envs, "seed": seed, "vec_env_cls": vec_env_cls}
        env = recipes.build_env(
            recipe, self.normalization, cap, env_kwargs=recipe["env_kwargs"] | env_kwargs, **arguments
        )
        try:
            self._require_fit(env)
        except ValueError:
            env.close()
            raise
        return env

    def around(self, env: gym.Env) -> VecEnv:
        """Put a user's env under the model's normalisation and frame stack. The env is neither reset nor stepped."""
        frames = (self.recipe or self.origin or {}).get("frame_stack")
        vector: VecEnv = DummyVecEnv([lambda: plain(env)])
        if all(isinstance(part, spaces.Box) for part in by_key(vector.observation_space).values()) or not frames:
            vector = recipes.normalized_and_stacked(vector, self.normalization, frames)
        self._require_fit(vector)
        return vector

    def _require_fit(self, env: VecEnv) -> None:
        advice = f"{recipes.USE_THE_SAME_ENV} {self.advice()}"
        seen, wanted = by_key(env.observation_space), by_key(self._observation_space)
        if seen.keys() != wanted.keys() or not all(_fits(seen[key], part) for key, part in wanted.items()):
            takes, gives = describe(self._observation_space), describe(env.observation_space)
            raise ValueError(f"The model takes {takes}, but this env gives {gives}. {advice}")
        if env.action_space != self._action_space:
            raise ValueError(f"The model acts in {self._action_space}, but this env in {env.action_space}. {advice}")
        if self.layout and (layout := layout_of(env)) and layout.fields != self.layout.fields:
            raise ValueError(f"This env's observations have other ranges or shapes than the model's. {advice}")

    def advice(self) -> str:
        """Say how to describe the env to the ndqn command."""
        if self.origin is None or "env_id" not in self.origin:
            return "The ndqn command takes its id with --env, arguments with --env-kwarg, and wrappers with --wrapper."
        return f"For the ndqn command, that is: {command_flags(self.origin)}"


def _admit(value: Any, gate: Gate, kinds: Kinds) -> Any:
    """Pass a recipe's value through the gate. With `kinds` it holds wrappers, alone or as keys to their arguments."""
    if kinds and isinstance(value, list):
        return [_admit(item, gate, kinds) for item in value]
    if kinds and isinstance(value, dict):
        return {_admit(name, gate, kinds): gate.admit(arguments) for name, arguments in value.items()}
    if kinds and isinstance(value, str):
        found = gate.find(value, kinds)
        return found if isinstance(found, type) else present_path(value)  # the Zoo takes a function only by its path
    return gate.admit(value, kinds)


def _fits(seen: Any, wanted: spaces.Space) -> bool:
    is_transposed = is_image_space(seen) and wanted.shape == (seen.shape[2], *seen.shape[:2])
    return is_transposed or describe(seen) == describe(wanted)
