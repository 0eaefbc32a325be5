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
from sb3_ndqn.config.options import FIXED_OPTIONS, OPTIONS, checked
from sb3_ndqn.config.values import reject_unknown
from sb3_ndqn.encoding.gate import Gate
from sb3_ndqn.persistence.atomic import PathOrFile, open_to_read
from sb3_ndqn.persistence.by_weights import options_by_weights
from sb3_ndqn.persistence.generators import global_generators_kept
from sb3_ndqn.persistence.model_file import REPLAY_MEMBER, ModelFile
from sb3_ndqn.persistence.replay_file import file_of_pickled
from sb3_ndqn.persistence.same_network import takes_weights_of
from sb3_ndqn.persistence.saved_code import OPTIMIZER, admit_attributes, names_code
from sb3_ndqn.spaces.actions import actions_for
from sb3_ndqn.spaces.observations import describe
from sb3_ndqn.spaces.tables import differ_in_rows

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
    """Open a model. One that gets neither an env nor a seed leaves the global generators as they were."""
    is_bystander = request.env is None and request.overrides.get("seed") is None
    with open_to_read(path, ".zip") as file, global_generators_kept() if is_bystander else nullcontext():
        model = _load(builder, file, Gate(path, request.trust), request)
    if is_bystander and model.seed is None:  # its seed came from a generator that was put back, and would repeat
        model.training_run.seed(secrets.randbits(31))
    return model


def _load(builder: Builder, file: IO[bytes], gate: Gate, request: Request) -> Any:
    saved = ModelFile(file, gate, request.device)
    if request.print_system_info:
        print("== CURRENT SYSTEM INFO ==", get_system_info(print_info=False)[1], sep="\n")
        print("== SAVED MODEL SYSTEM INFO ==", saved.system_info, sep="\n")
    decoded = saved.attributes()
    recorded = {key: decoded.get(key, default) for key, default in FIXED_OPTIONS.items()}
    given = _replacements(request, {*OPTIONS, *decoded}, builder.model_class)
    kept = {key: value for key, value in decoded.items() if key not in given}
    if request.env is not None:
        kept.pop("env", None)
    if (old_replay := file_of_pickled(kept.get("replay_buffer"), gate)) is not None:
        del kept["replay_buffer"]
    attributes, withheld = admit_attributes(kept, gate, builder.model_class, request.env is not None)
    attributes |= _spaces_like_gyms(saved, attributes, request.env) | given
    attributes["policy_kwargs"] = _policy_kwargs(attributes, request.overrides.get("policy_kwargs"))
    if "policy_kwargs" in withheld:  # the optimiser's state is for a class that was not let in
        withheld["policy_kwargs"].optimizer_state = saved.parameters.pop(OPTIMIZER, None)
    try:
        _require_same_network(saved.name, recorded, given)
        model = _build(builder, attributes, saved, request, "policy_kwargs" in withheld)
    except (ValueError, RuntimeError):
        # Version 1 recorded options that were assigned after the network had been built.
        if saved.version != 1 or not (actual := options_by_weights(saved, attributes, recorded, given)):
            raise
        model = _build(builder, attributes | actual, saved, request, "policy_kwargs" in withheld)
    model.training_run.withheld = withheld
    model.training_run.choices.given |= given.keys() & OPTIONS.keys()
    model.training_run.record.came_from(gate)
    with zipfile.ZipFile(file) as archive:
        if replay := archive.open(REPLAY_MEMBER) if REPLAY_MEMBER in archive.namelist() else old_replay:
            model.load_replay_buffer(replay, truncate_last_traj=False)
    return model


def _replacements(request: Request, known: set[str], model_class: type) -> Settings:
    """Return what the user gives in place of saved attributes. As in SB3, an unknown custom object is skipped."""
    reject_unknown(request.overrides, {*known, *inspect.signature(model_class).parameters}, "NDQN.load")
    objects = {key: value for key, value in request.custom_objects.items() if key in known}
    return objects | {key: value for key, value in request.overrides.items() if key != "policy_kwargs"}


def _policy_kwargs(attributes: StateDict, expected: Settings | None) -> Settings:
    """Return the policy's arguments. Those that `load` got as a keyword are only compared with them, as in SB3."""
    stored = dict(attributes.get("policy_kwargs") or {})
    stored.pop("device", None)  # which early versions of SB3 recorded
    if expected is not None and expected != stored:
        raise ValueError(
            f"The specified policy kwargs do not equal the stored policy kwargs. Stored kwargs: {stored}, "
            f"specified kwargs: {expected}. To replace them, put them in custom_objects."
        )
    return stored


def _spaces_like_gyms(saved: ModelFile, attributes: StateDict, env: object) -> StateDict:
    """Take the env's spaces for those of OpenAI Gym, as Gymnasium has changed the bounds of CartPole and others."""
    present = {key: getattr(env, key, None) for key in _SPACES if key in attributes and saved.is_from_gym(key)}
    return {
        key: space
        for key, space in present.items()
        if isinstance(space, spaces.Space) and describe(space) == describe(attributes[key])
    }


def _spaces_of_longer_tables(attributes: StateDict, env: Any) -> StateDict:
    """Take the env's spaces if the model reads tables row by row, and the env's differ only in their lengths."""
    torso = checked({"torso": attributes.get("torso")})["torso"]
    if not torso or torso["kind"] != "items":
        return {}
    present = {key: getattr(env, key) for key in _SPACES}
    saved_flat, flat = (
        actions_for(each["action_space"], attributes["bins"], attributes["branches"]).flat
        for each in (attributes, present)
    )
    fits = differ_in_rows(attributes["observation_space"], saved_flat, present["observation_space"], flat)
    return present if fits and type(present["action_space"]) is type(attributes["action_space"]) else {}


def _require_same_network(name: str, recorded: Settings, given: Settings) -> None:
    for key, value in checked({key: given[key] for key in recorded.keys() & given.keys()}).items():
        # A user's class may have moved, so one can stand in for another. Its weights must still fit.
        if not takes_weights_of(key, value, recorded[key]) and not (names_code(value) and names_code(recorded[key])):
            raise ValueError(
                f"{name} has the weights of a network with {key}={recorded[key]!r}, so it cannot be loaded with "
                f"{key}={value!r}. Leave {key} out, or train a new model."
            )


def _build(builder: Builder, attributes: StateDict, saved: ModelFile, request: Request, new_optimizer: bool) -> Any:
    """Make an empty model, give it the attributes, set it up and load its tensors."""
    if missing := [key for key in ("policy_class", *_SPACES) if key not in attributes]:
        raise ValueError(f"{saved.name} was saved without its {missing[0]}, so no model can be built from it.")
    attributes = dict(attributes)
    env = attributes.pop("env", None)
    if request.env is not None:
        env = builder.wrap_env(request.env, attributes.get("verbose", 0))
        attributes |= _spaces_of_longer_tables(attributes, env)
        check_for_correct_spaces(env, *(attributes[key] for key in _SPACES))
        attributes |= {"n_envs": env.num_envs} | ({"_last_obs": None} if request.force_reset else {})
    policy = attributes["policy_class"]
    model = builder.model_class(policy=policy, env=env, device=request.device, _init_setup_model=False)
    vars(model).update(attributes)
    builder.set_up(model)

    saved.require_known(*builder.torch_names(model))
    fresh = model.policy.optimizer.state_dict()
    parameters = saved.parameters | ({OPTIMIZER: fresh} if new_optimizer else {})
    groups, count = parameters.get(OPTIMIZER, {}).get("param_groups", []), len(fresh["param_groups"][0]["params"])
    if has_target := len(groups) == 1 and len(groups[0]["params"]) == 2 * count:  # before 2.4, SB3 listed its weights
        online = groups[0] | {"params": groups[0]["params"][:count]}
        parameters[OPTIMIZER] = parameters[OPTIMIZER] | {"param_groups": [online]}
    model.set_parameters(parameters, exact_match=True, device=request.device)
    if has_target:
        warnings.warn("This zip is from SB3 before 2.4, so we truncated the optimizer state to q_net.", stacklevel=2)
    for name, variable in saved.variables.items():
        if variable is not None:
            recursive_setattr(model, f"{name}.data", variable.data)
    return model
