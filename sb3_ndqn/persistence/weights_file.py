"""The Q-network's weights alone, as safetensors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import safetensors
import safetensors.torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_ndqn.common.extensions import Kind, is_own_option, path_of
from sb3_ndqn.common.spaces import describe
from sb3_ndqn.common.torch_private import as_if_uncompiled
from sb3_ndqn.persistence import migrations
from sb3_ndqn.persistence.archive import check_version, reporting_damage, require_match
from sb3_ndqn.persistence.atomic import atomic_write, path_to_read
from sb3_ndqn.persistence.migrations import VERSION
from sb3_ndqn.settings import NETWORK_OPTIONS, shape_of

_SUFFIX, _METADATA_KEY = ".safetensors", "sb3_ndqn"


def weights_layout(options: Mapping[str, Any], observations: spaces.Space, actions: spaces.Space) -> Kind:
    """What the weights are of, as it reads back from JSON. A user's class is given by its import path."""
    layout: Kind = {"observation space": describe(observations), "action space": describe(actions)}
    for name in NETWORK_OPTIONS:
        option: Any = shape_of(name, options[name])
        layout[name] = option | {"kind": path_of(option["kind"])} if is_own_option(option) else option
    return json.loads(
        json.dumps(layout, default=lambda value: value.tolist() if hasattr(value, "tolist") else path_of(value))
    )


def write_weights(path: str | Path, network: nn.Module, layout: Kind, mask_source: str | None) -> None:
    tensors = {
        name: tensor.cpu().contiguous().clone() for name, tensor in as_if_uncompiled(network.state_dict()).items()
    }
    metadata = json.dumps({"version": VERSION, "layout": layout, "masks": mask_source})
    with atomic_write(path, _SUFFIX) as file:
        file.write(safetensors.torch.save(tensors, {_METADATA_KEY: metadata}))


def is_weights_file(file: IO[bytes]) -> bool:
    """Whether an open file is safetensors, which begin with the length of their JSON in eight bytes."""
    start, head = file.tell(), file.read(10)
    file.seek(start)
    return head[4:] == b'\0\0\0\0{"'


def read_weights(path: str | Path, networks: list[nn.Module], layout: Kind) -> str | None:
    """Returns where the masks came from that the weights were trained with, if any."""
    with reporting_damage(path), safetensors.safe_open(path_to_read(path, _SUFFIX), "pt") as file:
        metadata = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
    if metadata is None:
        raise ValueError(f"{path} is not an sb3-ndqn weights file. Check the path.")
    check_version(path, metadata["version"], VERSION)
    metadata = migrations.weights(metadata)
    require_match(path, NETWORK_OPTIONS | metadata["layout"], layout)
    require_same_shapes(path, tensors, networks[0].state_dict())
    for network in networks:
        network.load_state_dict(tensors)
    return metadata["masks"]


def require_same_shapes(name: object, saved: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    for key in sorted(saved.keys() | wanted.keys()):
        found, needed = (tuple(tensors[key].shape) if key in tensors else "absent" for tensors in (saved, wanted))
        if found != needed:
            raise ValueError(
                f"{name} is of another network or space: {key} is {found} there, and {needed} in this model. "
                "Build the model with the env and settings that it was trained with."
            )
