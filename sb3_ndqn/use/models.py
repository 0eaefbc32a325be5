"""Opening a model to use it, and playing with it."""

from pathlib import Path
from typing import Any

import numpy as np

from sb3_ndqn.acting.epsilon import epsilon_greedy
from sb3_ndqn.envs.recipe import import_packages, is_atari, on_other_env, usual_recipe
from sb3_ndqn.ndqn import NDQN

ATARI_EPSILON = 0.001  # with none, a greedy agent can wait for ever
MAX_FRAMES = 108_000  # half an hour of Atari


def open_model(path: str | Path, env_id: str | None = None, gym_packages: tuple[str, ...] = ()) -> NDQN:
    """From a zip, or a run's folder. `env_id` replaces the recorded one, or stands in for a record."""
    model = NDQN.load(find_zip(Path(path)))
    recipe = model._env_recipe
    if env_id is not None:
        import_packages({"env_id": env_id, "gym_packages": gym_packages})
        recipe = usual_recipe(env_id, model.observation_space) if recipe is None else on_other_env(recipe, env_id)
    if recipe is not None:
        model._env_recipe = recipe | {"gym_packages": [*recipe.get("gym_packages", ()), *gym_packages]}
    return model


def find_zip(path: Path) -> Path:
    """In a run's folder, the final model. If the run has not ended, the best so far."""
    if not path.is_dir():
        return path
    finals = [config.parent.with_name(f"{config.parent.name}.zip") for config in path.glob("*/config.yml")]
    checkpoints = sorted(path.glob("rl_model_*_steps.zip"), key=lambda file: -file.stat().st_mtime)
    for candidate in [*finals, path / "best_model.zip", path / "best_mean_model.zip", *checkpoints]:
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"{path} holds no model. Name a zip, or one run's folder, such as logs/ndqn/CartPole-v1_1.")


def plays_atari(model: NDQN) -> bool:
    if model._env_recipe is None:
        return False
    import_packages(model._env_recipe)
    return is_atari(model._env_recipe["env_id"])


class Player:
    """The model's best legal action, or with chance `epsilon` a random one."""

    def __init__(self, model: NDQN, epsilon: float | None, seed: int | None) -> None:
        self.epsilon = ATARI_EPSILON * plays_atari(model) if epsilon is None else epsilon
        self._model, self._rng = model, np.random.default_rng(seed)

    def act(self, obs: Any, action_masks: Any = None) -> np.ndarray:
        """For a batch of observations."""
        model, actions = self._model, self._model._actions
        best = model.predict(obs, deterministic=True, action_masks=action_masks)[0]
        if self.epsilon == 0:
            return best
        masks = model._masks_to_obey(obs, action_masks, len(best))
        flat, _ = epsilon_greedy(lambda: actions.encode(best), self.epsilon, len(best), actions.flat, self._rng, masks)
        return actions.decode(flat)
