"""The weights that `set_parameters` is given: read from a zip, and compared with the networks that they are for."""

import pickle
import re
import warnings
from collections.abc import Collection, Mapping
from typing import IO

import torch as th
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.encoding.gate import Gate, RefusedError
from sb3_ndqn.persistence.archive import open_zip

VARIABLES = "pytorch_variables"  # the member for tensors that belong to no module
_PLAIN_STREAM = re.compile(r"(^|\.)q_net\.\d+\.\w+$")
_DUELING_STREAM = re.compile(r"(^|\.)q_net\.(value|advantage)\.\d+\.\w+$")


class OtherNetworkError(ValueError, RuntimeError):
    """Also a RuntimeError, because that is what code written for SB3 catches."""


def read_members(file: IO[bytes], gate: Gate, device: th.device | str) -> StateDict:
    """Read each .pth of a zip. Unless the file is trusted, torch builds nothing but tensors and plain values."""
    members = {}
    with open_zip(file, gate.name, "policy.pth") as archive:
        for member in (name for name in archive.namelist() if name.endswith(".pth")):
            name = VARIABLES if member == "tensors.pth" else member.removesuffix(".pth")  # its name in early SB3
            try:
                with archive.open(member) as content:
                    members[name] = th.load(content, get_device(device), weights_only=not gate.trust)
            except (pickle.UnpicklingError, RuntimeError) as error:
                named = re.search(r"GLOBAL ([\w.]+)", str(error))
                refusal = RefusedError(f"{named[1]}, which could run code" if named else "something other than tensors")
                raise gate.explained(refusal, f"its member {member}", "Use another copy of the file.") from error
    return members


def read_parameters(file: IO[bytes], name: object, device: th.device | str, known: Collection[str]) -> StateDict:
    """Read the state dicts in a zip, which must be of the `known` attributes."""
    with open_zip(file, name, "policy.pth", verify=True) as archive:
        if not any(member.endswith(".pth") for member in archive.namelist()):
            raise ValueError(f"{name} is a zip, but holds no weights of a Stable-Baselines3 model. Check the path.")
    parameters = read_members(file, Gate(name, trust=False), device)
    parameters.pop(VARIABLES, None)
    require_known(name, parameters, known)
    return parameters


def require_known(name: object, saved: Collection[str], known: Collection[str]) -> None:
    """SB3 would follow any saved name, attribute by attribute, and write to what it finds."""
    if unknown := [key for key in saved if key not in known]:
        raise ValueError(f"{name} has weights for {unknown[0]}, which this model lacks. Load it with its own class.")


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
