"""What a model knows of the env that it was trained on."""

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ndqn.common.aliases import StateDict
from sb3_ndqn.envs import recipe as recipes


class EnvRecord:
    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.recipe: recipes.Recipe | None = None
        self.normalization: StateDict | None = None
        self._spaces = observation_space, action_space

    def update(self, env: VecEnv | None) -> None:
        """A loaded model keeps its recipe if it trains on under wrappers that cannot be told from outside."""
        if env is not None:
            if recipe := recipes.recipe_of(env):
                self.recipe = recipes.keeping_types(recipes.with_packages_of(self.recipe, recipe))
            self.normalization = recipes.normalization_of(unwrap_vec_normalize(env))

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
                "Build the env yourself, or give the ndqn command its id with --env."
            )
        env = recipes.build_env(self.recipe, self.normalization, n_envs, seed, vec_env_cls, cap, **env_kwargs)
        recipes.require_fit(env, *self._spaces)
        return env
