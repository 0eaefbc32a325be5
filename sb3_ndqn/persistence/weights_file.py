"""The Q-network's weights alone, as safetensors."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_ndqn.config.extensions import Kind, is_own_option, path_of
from sb3_ndqn.config.options import FIXED_OPTIONS, shape_of
from sb3_ndqn.networks.torch_private import as_if_uncompiled
from sb3_ndqn.networks.value_range import ValueRange
from sb3_ndqn.persistence import migrations
from sb3_ndqn.persistence.archive import check_version, reporting_damage, require_match
from sb3_ndqn.persistence.atomic import atomic_write, open_to_read
from sb3_ndqn.persistence.migrations import VERSION
from sb3_ndqn.persistence.same_network import takes_weights_of
from sb3_ndqn.spaces.observations import describe

_SUFFIX, _METADATA_KEY = ".safetensors", "sb3_ndqn"


def weights_layout(options: Mapping[str, Any], observations: spaces.Space, actions: spaces.Space) -> Kind:
    """Describe the spaces and the network, as JSON gives them back. A user's class is given by its import path."""
    layout: Kind = {"observation space": describe(observations), "action space": describe(actions)}
    for name in FIXED_OPTIONS:
        option: Any = shape_of(name, options[name])
        layout[name] = option | {"kind": path_of(option["kind"])} if is_own_option(option) else option
    return json.loads(
        json.dumps(layout, default=lambda value: value.tolist() if hasattr(value, "tolist") else path_of(value))
    )


def write_weights(path: str | Path, network: nn.Module, layout: Kind, mask_source: str | None) -> None:
    """Write the network's tensors, with what they are of as metadata."""
    tensors = {
        name: tensor.cpu().contiguous().clone() for name, tensor in as_if_uncompiled(network.state_dict()).items()
    }
    metadata = json.dumps({"version": VERSION, "layout": layout, "masks": mask_source})
    with atomic_write(path, _SUFFIX) as file:
        file.write(safetensors.torch.save(tensors, {_METADATA_KEY: metadata}))


def read_weights(path: str | Path, networks: list[nn.Module], layout: Kind) -> str | None:
    """Load the file into each network, and return where the masks came from that it was trained with, if any."""
    if zipfile.is_zipfile(path):
        raise ValueError(f"{path} is a zip, and no weights file. For a model, use NDQN.load or set_parameters.")
    with open_to_read(path, _SUFFIX) as raw, reporting_damage(path), safetensors.safe_open(raw.name, "pt") as file:
        metadata = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
    if metadata is None:
        raise ValueError(f"{path} is not an sb3-ndqn weights file. Check the path.")
    check_version(path, metadata["version"], VERSION)
    metadata = migrations.weights(metadata)
    saved = FIXED_OPTIONS | metadata["layout"]
    saved |= {name: layout[name] for name in FIXED_OPTIONS if takes_weights_of(name, layout[name], saved[name])}
    require_match(path, saved, layout)
    require_same_shapes(path, tensors, networks[0])
    for network in networks:
        network.load_state_dict(tensors)
    return metadata["masks"]


def require_same_shapes(name: object, saved: dict[str, Tensor], network: nn.Module) -> None:
    """Refuse tensors that do not fit the network, and name the first such."""
    wanted = network.state_dict()
    ranges = tuple(f"{place}." for place, module in network.named_modules() if isinstance(module, ValueRange))
    for key in sorted(saved.keys() | {key for key in wanted if not key.startswith(ranges)}):  # a range can start afresh
        found, needed = (tuple(tensors[key].shape) if key in tensors else "absent" for tensors in (saved, wanted))
        if found != needed:
            raise ValueError(
                f"{name} is of another network or space: {key} is {found} there, and {needed} in this model. "
                "Build the model with the env and settings that it was trained with."
            )
