"""The Q-network's weights alone, as safetensors."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from sb3_ndqn.common.spaces import describe
from sb3_ndqn.persistence.archive import check_version, reporting_damage, require_match
from sb3_ndqn.persistence.atomic import atomic_write, path_to_read
from sb3_ndqn.settings import NETWORK_OPTIONS

VERSION = 1
_SUFFIX, _METADATA_KEY = ".safetensors", "sb3_ndqn"


def write_weights(model: Any, path: str | Path) -> None:
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in model.q_net.state_dict().items()}
    metadata = json.dumps({"version": VERSION, "layout": _layout(model)})
    with atomic_write(path, _SUFFIX) as file:
        file.write(safetensors.torch.save(tensors, {_METADATA_KEY: metadata}))


def read_weights(model: Any, path: str | Path) -> None:
    with reporting_damage(path), safetensors.safe_open(path_to_read(path, _SUFFIX), "pt") as file:
        metadata = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
    if metadata is None:
        raise ValueError(f"{path} is not an sb3-ndqn weights file. Check the path.")
    check_version(path, metadata["version"], VERSION)
    require_match(path, NETWORK_OPTIONS | metadata["layout"], _layout(model))
    require_same_shapes(path, tensors, model.q_net.state_dict())
    model.q_net.load_state_dict(tensors)
    model.q_net_target.load_state_dict(tensors)


def require_same_shapes(name: object, saved: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    for key in sorted(saved.keys() | wanted.keys()):
        found, needed = (tuple(tensors[key].shape) if key in tensors else "absent" for tensors in (saved, wanted))
        if found != needed:
            raise ValueError(
                f"{name} is of another network or space: {key} is {found} there, and {needed} in this model. "
                "Build the model with the env and settings that it was trained with."
            )


def _layout(model: Any) -> dict[str, Any]:
    spaces = {"observation space": describe(model.observation_space), "action space": describe(model.action_space)}
    return spaces | {name: getattr(model, name) for name in NETWORK_OPTIONS}
