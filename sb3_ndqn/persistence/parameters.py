"""Comparing the weights that `set_parameters` is given with the networks that they are for."""

import re
import warnings
from collections.abc import Collection, Mapping

from torch import nn

from sb3_ndqn.aliases import StateDict

_PLAIN_STREAM = re.compile(r"(^|\.)q_net\.\d+\.\w+$")
_DUELING_STREAM = re.compile(r"(^|\.)q_net\.(value|advantage)\.\d+\.\w+$")


class OtherNetworkError(ValueError, RuntimeError):
    """The weights are of another network. This is also a RuntimeError, which code written for SB3 catches."""


def check_parameters(parameters: StateDict, networks: Mapping[str, nn.Module], exact_match: bool) -> None:
    """Name the cause where torch would list keys, or would load nothing without a word."""
    for name, network in networks.items():
        if not isinstance(given := parameters.get(name), Mapping) or not given:
            continue
        own = network.state_dict().keys()
        fitting = own & given.keys()
        if (advice := _dueling_advice(given.keys() - own, own)) is not None:
            # An optimiser's state goes by the order of the weights, so it cannot be loaded in part.
            if exact_match or not fitting or "policy.optimizer" in parameters:
                raise OtherNetworkError(advice)
            warnings.warn(f"Only the layers before the streams were loaded. {advice}", stacklevel=3)
        elif not fitting and not exact_match:
            raise OtherNetworkError(
                f"None of the weights given for {name!r} has a name in this model, so nothing would be loaded. They "
                f"begin with {next(iter(given))!r}, and the model's with {next(iter(own), None)!r}. Rename them, or "
                "build the model with the settings that they were trained with."
            )


def _dueling_advice(unknown: Collection[str], own: Collection[str]) -> str | None:
    if _has(unknown, _PLAIN_STREAM) and _has(own, _DUELING_STREAM):
        return (
            "These weights are of a network with one stream, as DQN's are, and this model has two, as dueling is on "
            "by default. Build it with dueling=False, or open their zip with NDQN.load."
        )
    if _has(unknown, _DUELING_STREAM) and _has(own, _PLAIN_STREAM):
        return "These weights are of a dueling network, and this model has one stream. Build it with dueling=True."
    return None


def _has(keys: Collection[str], pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(str(key)) for key in keys)
