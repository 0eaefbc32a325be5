"""Whether the options of a model and of a file describe the same network, however they are written."""

import inspect
import json
from typing import Any

from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_ndqn.config.kinds import C51_ENDS
from sb3_ndqn.config.options import shape_of
from sb3_ndqn.networks.torsos import TORSOS, ConvTorso


def takes_weights_of(name: str, option: Any, saved: Any) -> bool:
    """Say whether a network with this option takes the weights of one that had `saved`."""
    if name == "torso":
        return _with_defaults(option) == _with_defaults(saved)
    if name == "head" and option["kind"] == "c51" and "v_min" not in option:
        # A range that follows the values can start from the fixed default one, which earlier releases gave it.
        return saved in (option, option | C51_ENDS)
    return shape_of(name, option) == shape_of(name, saved)


def _with_defaults(torso: Any) -> Any:
    """Add the settings that a built-in torso leaves out."""
    if not isinstance(torso, dict) or torso["kind"] not in TORSOS:
        return torso
    torso_class = TORSOS[torso["kind"]]
    lineage = torso_class.__mro__
    defaults: dict[str, Any] = {}
    for base in reversed(lineage[: lineage.index(BaseFeaturesExtractor)]):  # each passes on what it does not name
        parameters = inspect.signature(base).parameters.values()
        defaults |= {each.name: each.default for each in parameters if each.default is not each.empty}
    if issubclass(torso_class, ConvTorso):
        defaults["convs"] = torso_class.default_convs
    return json.loads(json.dumps(defaults)) | torso  # with lists for tuples, as in a checked option
