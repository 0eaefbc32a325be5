"""Opening a model to use it."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from sb3_ndqn.common.aliases import Settings
from sb3_ndqn.envs.recipe import Recipe, import_packages, on_other_env, usual_recipe, with_wrappers
from sb3_ndqn.ndqn import NDQN


def open_model(
    path: str | Path,
    env_id: str | None = None,
    gym_packages: tuple[str, ...] = (),
    wrappers: Sequence[str | Settings] = (),
) -> NDQN:
    """From a zip, or a run's folder. `env_id` replaces the recorded one, or stands in for a record.

    `wrappers` are written as in an entry's `env_wrapper`, and go on after any that are recorded.
    """
    model = NDQN.load(find_zip(Path(path)))
    recipe, origin = model.parts.record.recipe, model.parts.record.origin or {}
    if recipe is None and wrappers:
        env_id = env_id or origin.get("env_id")
    if env_id is not None:
        import_packages({"env_id": env_id, "gym_packages": gym_packages})
        recipe = _stand_in(model, env_id, wrappers) if recipe is None else on_other_env(recipe, env_id)
    if recipe is not None:
        recipe = with_wrappers(recipe, wrappers)
        model.parts.record.recipe = recipe | {"gym_packages": [*recipe.get("gym_packages", ()), *gym_packages]}
    return model


def _stand_in(model: NDQN, env_id: str, wrappers: Sequence[str | Settings]) -> Recipe:
    """For a model that has no recipe, from what it does know of its env."""
    recipe, origin = usual_recipe(env_id, model.observation_space), model.parts.record.origin or {}
    if "env_wrapper" in recipe and with_wrappers(recipe, wrappers) is recipe:  # an Atari game, wrapped as SB3 does
        return recipe
    if len(wrappers) < len(trained_with := origin.get("wrappers", ())):
        warnings.warn(
            f"The model was trained under the wrappers {', '.join(trained_with)}. Name those that change what it sees "
            "or does with --wrapper.",
            stacklevel=1,
        )
    kwargs = origin["env_kwargs"] if origin.get("env_id") == env_id else {}
    return {"env_id": env_id, "env_kwargs": kwargs, "frame_stack": origin.get("frame_stack")}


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
