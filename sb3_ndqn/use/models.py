"""Opening a model to use it."""

import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from sb3_ndqn.aliases import Settings
from sb3_ndqn.envs.recipes import recipe as recipes
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.use.run_arguments import evaluation_kwargs

TABLE_MODEL = "model.zip"  # in the folder of `ndqn fit`
_CHANGES_NO_PLAY = re.compile("^((Clip|Normalize|Transform)Reward|RecordVideo|HumanRendering|RenderCollection)$")


def open_model(
    path: str | Path,
    env_id: str | None = None,
    gym_packages: tuple[str, ...] = (),
    wrappers: Sequence[str | Settings] = (),
    trust: bool = False,
) -> NDQN:
    """Load a zip, or the model of a run's folder. `env_id` replaces the recorded one, or stands in for a record.

    `wrappers` are written as in an entry's `env_wrapper`, and go on after any that are recorded.
    """
    for package in gym_packages:  # first, as it may define a class that the zip names
        import_module(package)
    model = NDQN.load(find_zip(Path(path)), trust=trust)
    record = model.training_run.record
    if record.recipe is None and wrappers:
        env_id = env_id or (record.origin or {}).get("env_id")
    if env_id is None and (record.recipe is None or not (wrappers or gym_packages)):
        return model
    recipe = record.recipe and record.admitted(record.recipe)
    if env_id is not None:
        recipes.import_packages({"env_id": env_id})
        recipe = _stand_in(model, env_id, wrappers) if recipe is None else recipes.on_other_env(recipe, env_id)
    assert recipe is not None
    packages = [*recipe.get("gym_packages", ()), *gym_packages]
    record.replace_recipe(recipes.with_wrappers(recipe, wrappers) | {"gym_packages": packages})
    return model


def use_evaluation_env(model: NDQN, path: Path, trust: bool) -> None:
    """Give the env the arguments that it had in the evaluations of the run whose zip is at `path`."""
    record = model.training_run.record
    if record.recipe is not None and (kwargs := evaluation_kwargs(path, str(record.recipe["env_id"]), trust)):
        recipe = record.admitted(record.recipe)
        recipes.import_packages(recipe)
        kwargs = {key: value for key, value in kwargs.items() if key != "render_mode"}
        record.replace_recipe(recipes.on_other_env(recipe | {"env_kwargs": kwargs}, recipe["env_id"]))


def _stand_in(model: NDQN, env_id: str, wrappers: Sequence[str | Settings]) -> recipes.Recipe:
    """Make a recipe for a model that has none, from what it does know of its env."""
    record, recipe = model.training_run.record, recipes.usual_recipe(env_id, model.observation_space)
    if (
        "env_wrapper" in recipe and recipes.with_wrappers(recipe, wrappers) is recipe
    ):  # an Atari game, wrapped as SB3 does
        return recipe
    origin = record.admitted(record.origin or {})
    needed = [
        name for name in map(recipes.wrapper_name, origin.get("wrappers", ())) if not _CHANGES_NO_PLAY.search(name)
    ]
    if len(wrappers) < len(needed):
        raise ValueError(
            f"The model was trained under the wrappers {', '.join(needed)}, and its scores would be wrong without. "
            f"Name each with --wrapper, or give gymnasium.Wrapper for one that should be left out. {record.advice()}"
        )
    kwargs = origin["env_kwargs"] if origin.get("env_id") == env_id else {}
    kept = {key: origin[key] for key in ("frame_stack", "wrapper_statistics") if key in origin}
    return {"env_id": env_id, "env_kwargs": kwargs} | kept


def find_zip(path: Path) -> Path:
    """Return a zip's own path, or a run's final model, or its best so far if it has not ended."""
    if not path.is_dir():
        return path
    finals = [config.parent.with_name(f"{config.parent.name}.zip") for config in path.glob("*/config.yml")]
    checkpoints = sorted(path.glob("rl_model_*_steps.zip"), key=lambda file: -file.stat().st_mtime)
    for candidate in [*finals, path / "best_model.zip", path / "best_mean_model.zip", *checkpoints, path / TABLE_MODEL]:
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"{path} holds no model. Name a zip, or one run's folder, such as logs/ndqn/CartPole-v1_1.")
