"""Opening a model to use it."""

from pathlib import Path

from sb3_ndqn.envs.recipe import import_packages, on_other_env, usual_recipe
from sb3_ndqn.ndqn import NDQN


def open_model(path: str | Path, env_id: str | None = None, gym_packages: tuple[str, ...] = ()) -> NDQN:
    """From a zip, or a run's folder. `env_id` replaces the recorded one, or stands in for a record."""
    model = NDQN.load(find_zip(Path(path)))
    recipe = model.parts.record.recipe
    if env_id is not None:
        import_packages({"env_id": env_id, "gym_packages": gym_packages})
        recipe = usual_recipe(env_id, model.observation_space) if recipe is None else on_other_env(recipe, env_id)
    if recipe is not None:
        model.parts.record.recipe = recipe | {"gym_packages": [*recipe.get("gym_packages", ()), *gym_packages]}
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
