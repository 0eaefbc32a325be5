"""Telling a network's options from its weights, for a zip of version 1 whose options were assigned after the build."""

import re
import warnings
from itertools import product

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.kinds import C51_ENDS
from sb3_ndqn.config.options import FIXED_OPTIONS, NETWORK_OPTIONS, checked
from sb3_ndqn.networks.torsos import SHAPED_TORSOS, TORSOS
from sb3_ndqn.persistence.model_file import ModelFile
from sb3_ndqn.policies import make_policy
from sb3_ndqn.spaces.actions import Actions

# Options that are on if a weight of the online network has such a name.
_SIGNS = {
    "dueling": r"q_net\.value\.",
    "noisy": r".*\.weight_sigma",
    "autoscale": r"(inputs\.|value_)scale\.",
    "center_frames": r"inputs\.centering\.",
}
_LAST_LAYERS = re.compile(r"q_net\.(advantage\.)?\d+\.bias")
_TORSOS = [name for name, torso in TORSOS.items() if torso not in SHAPED_TORSOS]  # which came later
_HEAD_SIZES = 51, 200  # the defaults of c51 and qr. Other sizes fit either head.


def options_by_weights(saved: ModelFile, attributes: StateDict, recorded: Settings, given: Settings) -> Settings:
    """Find options under which the weights fit, and keep those `given`. Return none if the `recorded` ones fit."""
    weights = saved.parameters.get("policy", {})
    shapes = {key.removeprefix("q_net."): each.shape for key, each in weights.items() if key.startswith("q_net.")}
    attributes = FIXED_OPTIONS | attributes
    as_saved = attributes | {key: option for key, option in recorded.items() if key in given}
    if _shapes(as_saved) == shapes:
        return {}
    choices = _choices(attributes, shapes) | {key: [_in_version_1(key, given[key])] for key in recorded if key in given}
    for values in sorted(product(*map(enumerate, choices.values())), key=lambda row: sum(i > 0 for i, _ in row)):
        options = {key: value for key, (_, value) in zip(choices, values, strict=True)}
        if _shapes(attributes | options) == shapes:
            _tell_of_guesses(saved.name, attributes, options)
            return options
    if _shapes(as_saved) is None:
        return {}  # the network cannot be built at all, and the first error says why
    raise ValueError(
        f"The weights in {saved.name} do not fit its settings, as when head, ensemble or torso was assigned later. "
        "Pass those that it was built with to NDQN.load, as in head={'kind': 'qr', 'quantiles': 32}."
    )


def _in_version_1(name: str, option: object) -> object:
    """Give an option the meaning that it had in version 1, where a c51 head always had a fixed range."""
    head = checked({name: option})[name] if name == "head" else {}
    return C51_ENDS | head if head.get("kind") == "c51" else option


def _choices(attributes: StateDict, shapes: StateDict) -> dict[str, list[object]]:
    """List the values to try for each option, the likeliest first."""
    is_on = {key: any(re.match(sign, name) for name in shapes) for key, sign in _SIGNS.items()}
    choices: dict[str, list[object]] = {key: [on and (attributes[key] or True)] for key, on in is_on.items()}
    widths = [shape[0] for name, shape in shapes.items() if _LAST_LAYERS.fullmatch(name)]
    outputs = widths[-1] // Actions(attributes["action_space"]).count if widths else 1
    counts = [outputs // atoms for atoms in (1, *_HEAD_SIZES, _atoms_of(attributes["head"])) if outputs % atoms == 0]
    ensembles = [{"heads": count, "shared": shared} for count in set(counts) - {1} for shared in (True, False)]
    memory: list[object] = [
        {"size": shape[1]} for name, shape in shapes.items() if re.match(r"memory\..*weight_hh", name)
    ]
    cosines = [shape[1] for name, shape in shapes.items() if name == "embedding.linear.weight"]
    heads: list[object] = [{"kind": "iqn", "cosines": count} for count in cosines]
    heads = heads or ["scalar", {"kind": "c51"} | C51_ENDS, "qr"]
    chosen = attributes["_parts"]["choices"]["chosen"]
    others: Settings = {"head": heads, "ensemble": [1, *ensembles], "torso": [chosen.get("torso"), None, *_TORSOS]}
    others["recurrent"] = memory[:1] or [False]
    return choices | {key: [attributes[key], *values] for key, values in others.items()}


def _atoms_of(head: object) -> int:
    settings = head if isinstance(head, dict) else {}
    return settings.get("atoms") or settings.get("quantiles") or 1


def _shapes(attributes: StateDict) -> StateDict | None:
    """Return the shapes of the weights of a network with these attributes, or None if it cannot be built."""
    try:
        with warnings.catch_warnings(action="ignore"):
            options = checked({key: attributes[key] for key in NETWORK_OPTIONS}) | {"average_weights": 0}
            spaces = attributes["observation_space"], Actions(attributes["action_space"]).flat
            policy = make_policy(attributes["policy_class"], attributes["policy_kwargs"], options, *spaces, float)
    except (ValueError, RuntimeError, TypeError, KeyError, AssertionError):
        return None
    return {key: each.shape for key, each in policy.q_net.state_dict().items()}


def _tell_of_guesses(name: str, attributes: StateDict, options: Settings) -> None:
    """Warn of options whose settings the weights do not all show, such as the range of c51."""
    guessed = {key: value for key, value in options.items() if value != attributes[key] and key not in _SIGNS}
    if guessed := {key: value for key, value in guessed.items() if value not in ("scalar", 1, None, False)}:
        warnings.warn(
            f"The settings in {name} do not fit its weights, which are those of {guessed}. Any further settings of "
            "these are taken to be the defaults. If they were not, pass them to NDQN.load.",
            stacklevel=2,
        )
