"""From a zip to a model, with the steps of SB3's `load`, and with no code of the file's run unless it is trusted."""

import inspect
import secrets
import warnings
import zipfile
from collections.abc import Callable
from contextlib import nullcontext
from typing import IO, Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.save_util import recursive_setattr
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.options import OPTIONS
from sb3_ndqn.encoding.gate import Gate
from sb3_ndqn.persistence.atomic import PathOrFile, open_to_read
from sb3_ndqn.persistence.by_weights import options_by_weights
from sb3_ndqn.persistence.generators import global_generators_kept
from sb3_ndqn.persistence.model_file import REPLAY_MEMBER, SYSTEM_MEMBER, ModelFile
from sb3_ndqn.persistence.parameters import VARIABLES, read_members, require_known
from sb3_ndqn.persistence.replay_file import file_of_pickled
from sb3_ndqn.persistence.saved_code import OPTIMIZER, admit_attributes
from sb3_ndqn.spaces.observations import describe

_SPACES = ("observation_space", "action_space")


class Request(NamedTuple):
    """The arguments of `NDQN.load`."""

    env: Any
    device: th.device | str
    custom_objects: Settings
    print_system_info: bool
    force_reset: bool
    trust: bool
    overrides: Settings


class Builder(NamedTuple):
    """A model's class, and its private methods that SB3's `load` calls."""

    model_class: type
    wrap_env: Callable[..., Any]
    set_up: Callable[[Any], None]
    torch_names: Callable[[Any], tuple[list[str], list[str]]]


def load_model(builder: Builder, path: PathOrFile, request: Request) -> Any:
    is_bystander = request.env is None and request.overrides.get("seed") is None
    with open_to_read(path, ".zip") as file, global_generators_kept() if is_bystander else nullcontext():
        model = _load(builder, file, Gate(path, request.trust), request)
    if is_bystander and model.seed is None:  # its seed came from a generator that was put back, and would repeat
        model.training_run.seed(secrets.randbits(31))
    return model


def _load(builder: Builder, file: IO[bytes], gate: Gate, request: Request) -> Any:
    saved = ModelFile(file, gate.name)
    if request.print_system_info:
        _print_systems(file)
    model_class = builder.model_class
    known = {*OPTIONS, *inspect.signature(model_class).parameters}
    given = saved.replacements(request.overrides, request.custom_objects, known)
    # Of policy_kwargs as a keyword, SB3 only checks that they are the saved ones.
    to_compare = {"policy_kwargs": given.pop("policy_kwargs")} if "policy_kwargs" in request.overrides else {}
    members = read_members(file, gate, request.device)

    decoded = saved.attributes(skipped=[*given, *["env"] * (request.env is not None)])
    if (pickled_replay := file_of_pickled(decoded.get("replay_buffer"), gate)) is not None:
        del decoded["replay_buffer"]
    attributes, withheld = admit_attributes(decoded, gate, model_class, members.get(OPTIMIZER), request.env is not None)
    attributes |= _spaces_like_gyms(saved, attributes, request.env) | given
    attributes["policy_kwargs"] = _policy_kwargs(attributes.get("policy_kwargs", {}), **to_compare)
    if "policy_kwargs" in withheld:
        withheld["policy_kwargs"] = withheld["policy_kwargs"]._replace(idle=attributes["policy_kwargs"])
        members.pop(OPTIMIZER, None)

    try:
        if (misfit := saved.misfit(given)) is not None:
            raise ValueError(misfit)
        model = _model_with(builder, attributes, members, request, gate, "policy_kwargs" in withheld)
    except (ValueError, RuntimeError):
        # Version 1 recorded options that were assigned after the network had been built.
        if saved.version != 1 or not (actual := options_by_weights(gate.name, saved, attributes, given, members)):
            raise
        model = _model_with(builder, attributes | actual, members, request, gate, "policy_kwargs" in withheld)
    model.training_run.withheld = withheld
    model.training_run.choices.given |= given.keys() & OPTIONS.keys()
    model.training_run.record.came_from(gate)
    _load_included_replay(model, file, pickled_replay)
    return model


def _model_with(
    builder: Builder, attributes: StateDict, members: StateDict, request: Request, gate: Gate, skips_optimizer: bool
) -> Any:
    if missing := [key for key in ("policy_class", *_SPACES) if key not in attributes]:
        raise ValueError(f"{gate.name} was saved without its {missing[0]}, so no model can be built from it.")
    attributes = dict(attributes)
    env = attributes.pop("env", None)
    if request.env is not None:
        env = builder.wrap_env(request.env, attributes.get("verbose", 0))
        check_for_correct_spaces(env, *(attributes[key] for key in _SPACES))
        attributes |= {"n_envs": env.num_envs} | ({"_last_obs": None} if request.force_reset else {})
    model = builder.model_class(
        policy=attributes["policy_class"], env=env, device=request.device, _init_setup_model=False
    )
    vars(model).update(attributes)
    builder.set_up(model)

    with_state, variable_names = builder.torch_names(model)
    parameters = {name: state for name, state in members.items() if name != VARIABLES}
    variables = members.get(VARIABLES) or {}
    require_known(gate.name, parameters, with_state)
    require_known(gate.name, variables, variable_names)
    if skips_optimizer:
        parameters[OPTIMIZER] = model.policy.optimizer.state_dict()
    had_target = _drop_target_from_optimizer(parameters, model.policy.optimizer)
    model.set_parameters(parameters, exact_match=True, device=request.device)
    if had_target:
        warnings.warn(
            "This zip is from SB3 before 2.4, so we truncated the optimizer state to the online network. "
            "Nothing is lost.",
            stacklevel=2,
        )
    for name, variable in variables.items():
        if variable is not None:
            recursive_setattr(model, f"{name}.data", variable.data)
    return model


def _spaces_like_gyms(saved: ModelFile, attributes: StateDict, env: object) -> StateDict:
    """Gymnasium has changed the bounds of some of Gym's envs, CartPole among them, so the env's own spaces stand in."""
    present = {key: getattr(env, key, None) for key in _SPACES if key in attributes and saved.is_from_gym(key)}
    return {
        key: space
        for key, space in present.items()
        if isinstance(space, spaces.Space) and describe(space) == describe(attributes[key])
    }


def _policy_kwargs(saved: Settings, policy_kwargs: Settings | None = None) -> Settings:
    kept = {key: value for key, value in saved.items() if key != "device"}  # which early versions of SB3 recorded
    if policy_kwargs is not None and policy_kwargs != kept:
        raise ValueError(
            f"The specified policy kwargs do not equal the stored policy kwargs. Stored kwargs: {kept}, "
            f"specified kwargs: {policy_kwargs}. To replace them, put them in custom_objects."
        )
    return kept


def _drop_target_from_optimizer(parameters: StateDict, optimizer: th.optim.Optimizer) -> bool:
    """Before 2.4, SB3 gave the optimiser the target network's weights too, after the online network's."""
    groups = parameters.get(OPTIMIZER, {}).get("param_groups", [])
    count = len(optimizer.param_groups[0]["params"])
    if len(groups) != 1 or len(groups[0]["params"]) != 2 * count:
        return False
    parameters[OPTIMIZER] = parameters[OPTIMIZER] | {
        "param_groups": [groups[0] | {"params": groups[0]["params"][:count]}]
    }
    return True


def _load_included_replay(model: Any, file: IO[bytes], pickled: IO[bytes] | None) -> None:
    if pickled is not None:
        model.load_replay_buffer(pickled, truncate_last_traj=False)
    with zipfile.ZipFile(file) as archive:
        if REPLAY_MEMBER in archive.namelist():
            with archive.open(REPLAY_MEMBER) as member:
                model.load_replay_buffer(member, truncate_last_traj=False)


def _print_systems(file: IO[bytes]) -> None:
    print("== CURRENT SYSTEM INFO ==")
    get_system_info()
    with zipfile.ZipFile(file) as archive:
        is_known = SYSTEM_MEMBER in archive.namelist()  # since SB3 1.3
        print(
            "== SAVED MODEL SYSTEM INFO ==", archive.read(SYSTEM_MEMBER).decode() if is_known else "Unknown", sep="\n"
        )
