"""What is added to each of the Zoo's modules. The Zoo's own algorithms train through none of it."""

import importlib
import inspect
from functools import cache, wraps
from pathlib import Path
from typing import Any

from sb3_ndqn.envs.adapters.plain_spaces import plain
from sb3_ndqn.envs.adapters.playing import prepare_to_play
from sb3_ndqn.envs.exploration.bonus_wrappers import switch_bonuses_off
from sb3_ndqn.envs.masks import mask_source
from sb3_ndqn.ndqn import NDQN

ALGO = "ndqn"


def register() -> None:
    """Make `ndqn` known to RL Zoo. Needed only in an interpreter that skips `.pth` files."""
    for name in ("utils", "hyperparams_opt", "exp_manager"):
        extend(importlib.import_module(f"rl_zoo3.{name}"))


def extend(module: Any) -> None:
    """Add `ndqn` to a module of the Zoo's that has just been loaded."""
    if module.__name__ == "rl_zoo3.utils" and ALGO not in module.ALGOS:
        module.ALGOS[ALGO] = NDQN
        module.create_test_env = _for_watching(module.create_test_env)
    elif module.__name__ == "rl_zoo3.hyperparams_opt":
        from sb3_ndqn.zoo.search_space import convert, sample  # Optuna is slow to import

        module.HYPERPARAMS_SAMPLER[ALGO] = sample
        module.HYPERPARAMS_CONVERTER[ALGO] = convert
    elif module.__name__ == "rl_zoo3.exp_manager":
        module.ExperimentManager.__new__ = staticmethod(_new_manager)


def _for_watching(create_test_env: Any) -> Any:
    """`enjoy` adds up the rewards that it sees, which must be raw, and it passes no action masks."""

    @wraps(create_test_env)
    def create(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(create_test_env).bind(*args, **kwargs).arguments
        if is_ours := _is_our_run(Path(given.get("stats_path") or "")):
            entry = given["hyperparams"]
            own = entry.get("env_wrapper") or []
            last = {f"{plain.__module__}.{plain.__name__}": {"before_vector_wrapper": "vec_env_wrapper" in entry}}
            entry["env_wrapper"] = [*(own if isinstance(own, list) else [own]), last]  # the Zoo takes it out again
        env = switch_bonuses_off(create_test_env(*args, **kwargs))
        if is_ours or mask_source(env) is not None:
            prepare_to_play(env)
        return env

    return create


def _is_our_run(path: Path) -> bool:
    """The Zoo's tools do not pass on the algorithm, but they find a run at ALGO/ENV_N/ENV or at ALGO/ENV."""
    return (path.parent.parent if path.parent.name.startswith(f"{path.name}_") else path.parent).name == ALGO


def _new_manager(cls: type, args: object = None, algo: object = None, *_: object, **__: object) -> object:
    return object.__new__(_manager_class(cls) if algo == ALGO else cls)


@cache
def _manager_class(requested: type) -> type:
    from sb3_ndqn.zoo.manager import NDQNManager

    if issubclass(NDQNManager, requested):
        return NDQNManager
    # A user's subclass of the Zoo's manager keeps its overrides, on top of ours.
    return requested if issubclass(requested, NDQNManager) else type(requested.__name__, (requested, NDQNManager), {})
