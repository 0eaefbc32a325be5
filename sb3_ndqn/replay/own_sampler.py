"""Building a user's sampler, and trying it out."""

import inspect
from typing import Any

import numpy as np

from sb3_ndqn.config.extensions import Kind, class_of, require_callable, settings_of
from sb3_ndqn.replay.samplers import Sampler, checked_cells


def own_sampler(option: Kind) -> Sampler:
    sampler_class, settings = class_of("sampler", option, Sampler, {}), settings_of(option)
    require_callable("sampler", sampler_class, "Sampler(**settings)", **settings)
    return sampler_class(**settings)


def probe_sampler(sampler: Sampler) -> None:
    """Take a spare one through its life, so that a fault is named before training and not at the first snapshot."""
    rng, filled, count = np.random.default_rng(0), 48, 5
    for method, arguments in {"reset": (64,), "add": (np.arange(filled),), "anneal": (0.5,)}.items():
        _call(sampler, method, *arguments)
    cells = checked_cells(_call(sampler, "draw", rng, filled, count), filled, count)
    if (weights := _call(sampler, "weights", cells)) is not None and np.shape(weights) != (count,):
        raise ValueError(f"The weights of sampler must be None, or one for each cell. Got shape {np.shape(weights)}.")
    _call(sampler, "reprioritise", cells, np.ones(count, np.float32))


def _call(sampler: Sampler, method: str, *arguments: object) -> Any:
    form = f"{method}({', '.join(list(inspect.signature(getattr(Sampler, method)).parameters)[1:])})"
    require_callable(f"The {method} of sampler", getattr(sampler, method), form, *arguments)
    return getattr(sampler, method)(*arguments)
