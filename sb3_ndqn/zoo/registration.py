"""What is added to each of the Zoo's modules. Its own algorithms train through none of it."""

import importlib
import inspect
from functools import cache, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

ALGO = "ndqn"


def register() -> None:
    """Make `ndqn` known to RL Zoo. Needed only in an interpreter that skips `.pth` files."""
    for name in _EXTENDERS:
        extend(importlib.import_module(name))


def extend(module: ModuleType) -> None:
    _EXTENDERS[module.__name__](module)


def _add_algorithm(utils: Any) -> None:
    from sb3_ndqn.ndqn import NDQN

    if ALGO not in utils.ALGOS:
        utils.create_test_env = _for_watching(utils.create_test_env)
    utils.ALGOS[ALGO] = NDQN


def _for_watching(create_test_env: Any) -> Any:
    """`enjoy` adds up the rewards that it sees, which must be raw, and it passes no action masks."""
    from sb3_ndqn.envs.bonus_wrappers import switch_bonuses_off
    from sb3_ndqn.envs.masks import attach_masks, has_mask_method

    @wraps(create_test_env)
    def create(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(create_test_env).bind(*args, **kwargs)
        if is_ours := _is_our_run(call.arguments.get("stats_path")):
            _add_plain_spaces(call.arguments["hyperparams"])
        env = switch_bonuses_off(create_test_env(*args, **kwargs))
        if is_ours or has_mask_method(env):
            attach_masks(env)
        return env

    return create


def _is_our_run(stats_path: str | None) -> bool:
    """The Zoo's tools do not pass on the algorithm, but they find a run at ALGO/ENV_N/ENV or at ALGO/ENV."""
    if stats_path is None:
        return False
    path = Path(stats_path)
    return (path.parent.parent if path.parent.name.startswith(f"{path.name}_") else path.parent).name == ALGO


def _add_plain_spaces(hyperparams: dict[str, Any]) -> None:
    from sb3_ndqn.envs.adapters.plain_spaces import plain

    own = hyperparams.get("env_wrapper") or []
    last = {f"{plain.__module__}.{plain.__name__}": {"before_vector_wrapper": "vec_env_wrapper" in hyperparams}}
    hyperparams["env_wrapper"] = [*(own if isinstance(own, list) else [own]), last]  # the Zoo takes it out again


def _add_search_space(hyperparams_opt: Any) -> None:
    from sb3_ndqn.zoo.search_space import convert, sample

    hyperparams_opt.HYPERPARAMS_SAMPLER[ALGO] = sample
    hyperparams_opt.HYPERPARAMS_CONVERTER[ALGO] = convert


def _add_manager(exp_manager: Any) -> None:
    exp_manager.ExperimentManager.__new__ = staticmethod(_new_manager)


def _new_manager(cls: type, args: object = None, algo: object = None, *_: object, **__: object) -> object:
    return object.__new__(_manager_class(cls) if isinstance(algo, str) and algo == ALGO else cls)


@cache
def _manager_class(requested: type) -> type:
    from sb3_ndqn.zoo.manager import NDQNManager

    if issubclass(NDQNManager, requested):
        return NDQNManager
    # A user's subclass of the Zoo's manager keeps its overrides, on top of ours.
    return requested if issubclass(requested, NDQNManager) else type(requested.__name__, (requested, NDQNManager), {})


_EXTENDERS = {
    "rl_zoo3.utils": _add_algorithm,
    "rl_zoo3.hyperparams_opt": _add_search_space,
    "rl_zoo3.exp_manager": _add_manager,
}
