"""A model's zip. It has SB3's members, and its `data` holds the attributes as JSON."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Collection
from typing import IO, Any

import stable_baselines3
import torch as th
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.utils import get_device, get_system_info

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.options import NETWORK_OPTIONS
from sb3_ndqn.encoding.gate import Gate, RefusedError
from sb3_ndqn.encoding.json_values import from_json, to_json
from sb3_ndqn.networks.torch_private import as_if_uncompiled
from sb3_ndqn.persistence import migrations
from sb3_ndqn.persistence.archive import check_version, open_zip, reporting_damage
from sb3_ndqn.persistence.atomic import PathOrFile, atomic_write
from sb3_ndqn.persistence.migrations import MODEL_VERSION_KEY, VERSION
from sb3_ndqn.persistence.replay_file import write_replay
from sb3_ndqn.persistence.saved_code import OPTIMIZER
from sb3_ndqn.replay.buffer import CompressedReplayBuffer

REPLAY_MEMBER = "replay"
_SYSTEM = "system_info.txt"
_VARIABLES = "pytorch_variables"  # the member for tensors that belong to no module
_DQN_KEYS = {"target_update_interval", "exploration_final_eps", "policy_class"}
# A model builds these again, so they are neither written nor read.
_REBUILT = {"lr_schedule", "exploration_schedule", "batch_norm_stats", "batch_norm_stats_target"}


def save_model(
    model: Any, path: PathOrFile, attributes: Settings, left_out: set[str], with_state: list[str], variables: list[str]
) -> None:
    """Write the attributes that are not `left_out`, and the state dicts and the variables of these names."""
    left_out = left_out | _REBUILT | {name.partition(".")[0] for name in with_state + variables}
    members = model.get_parameters()
    members["policy"] = as_if_uncompiled(members["policy"])
    for key, withheld in model.training_run.withheld.items():
        attributes[key] = withheld.saved
        members |= {OPTIMIZER: withheld.optimizer_state} if withheld.optimizer_state else {}
    members[_VARIABLES] = {name: recursive_getattr(model, name) for name in variables}
    attributes = {key: value for key, value in attributes.items() if key not in left_out} | {MODEL_VERSION_KEY: VERSION}
    has_replay = isinstance(attributes.get("replay_buffer"), CompressedReplayBuffer)
    replay = attributes.pop("replay_buffer") if has_replay else None
    data = json.dumps({key: to_json(value) for key, value in attributes.items()}, indent=1)
    with atomic_write(path, ".zip") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("data", data)
        for name, content in members.items():
            with archive.open(f"{name}.pth", "w", force_zip64=True) as member:
                th.save(content, member)
        if replay is not None:
            with archive.open(REPLAY_MEMBER, "w", force_zip64=True) as member:
                write_replay(member, replay)
        archive.writestr("_stable_baselines3_version", stable_baselines3.__version__)
        archive.writestr(_SYSTEM, get_system_info(print_info=False)[1])


class ModelFile:
    """The content of a zip of any of SB3's algorithms. Unless the gate trusts the file, reading it runs no code."""

    def __init__(self, file: IO[bytes], gate: Gate, device: th.device | str) -> None:
        self.name = gate.name
        with open_zip(file, self.name) as archive:
            names = archive.namelist()
            self._data: Settings = json.loads(archive.read("data")) if "data" in names else {}
            self.version = self._data.get(MODEL_VERSION_KEY, 0) if isinstance(self._data, dict) else None  # 0 is SB3's
            check_version(self.name, self.version or 0, VERSION)
            if self.version is None or not any(name.endswith(".pth") for name in names):
                raise ValueError(f"{self.name} is a zip, but not a Stable-Baselines3 model. Check the path.")
            self.parameters = {
                name.removesuffix(".pth"): _read_tensors(archive.read(name), name, gate, device)
                for name in names
                if name.endswith(".pth")
            }
            self.system_info = archive.read(_SYSTEM).decode() if _SYSTEM in names else "Unknown"
        early_variables = self.parameters.pop("tensors", None)  # their name in early SB3
        self.variables: StateDict = self.parameters.pop(_VARIABLES, early_variables) or {}

    def attributes(self) -> StateDict:
        """Decode a DQN's attributes, in the newest layout. Whatever needs code is a `Reference` among them."""
        implied = {} if self.version else _dqn_settings(self._data, self.name)
        with reporting_damage(self.name, also=(ValueError, TypeError, RuntimeError)):
            decoded = {key: from_json(node) for key, node in self._data.items() if key not in _REBUILT}
        return migrations.model(decoded | implied)

    def mask_source(self) -> str | None:
        """Say where the masks came from that the weights were trained with. SB3's own zips have none."""
        return self.attributes()["_parts"]["masks"]["source"] if self.version else None

    def is_from_gym(self, key: str) -> bool:
        """Say whether that attribute is a space of OpenAI Gym."""
        return self._data.get(key, {}).get(":type:", "").startswith("<class 'gym.spaces.")

    def require_known(self, parameters: Collection[str], variables: Collection[str] | None = None) -> None:
        """Refuse tensors of other names than these. SB3 would follow any name, and write to what it finds there."""
        unknown = self.parameters.keys() - parameters
        if variables is not None:
            unknown |= self.variables.keys() - variables
        if unknown:
            raise ValueError(
                f"{self.name} has weights for {min(unknown)}, which this model lacks. Load it with its own class."
            )


def _read_tensors(content: bytes, member: str, gate: Gate, device: th.device | str) -> Any:
    try:
        return th.load(io.BytesIO(content), get_device(device), weights_only=not gate.trust)
    except (pickle.UnpicklingError, RuntimeError) as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        refusal = RefusedError(f"{named[1]}, which could run code" if named else "something other than tensors")
        raise gate.explained(refusal, f"its member {member}", "Use another copy of the file.") from error


def _dqn_settings(data: Settings, name: object) -> Settings:
    """Give the options that DQN trains with but does not store, or refuse a model that is no DQN."""
    if not data.keys() >= _DQN_KEYS or "n_quantiles" in data:
        origin = data.get("policy_class", {}).get("__module__", "an unknown module")
        raise ValueError(f"{name} is another algorithm's model (its policy is from {origin}). Load it with that class.")
    settings = NETWORK_OPTIONS | {"double": False, "n_steps": data.get("n_steps", 1)}
    # DQN records the buffer class that it chose for itself as if the user had.
    if (data.get("replay_buffer_class") or {}).get("__module__") == "stable_baselines3.common.buffers":
        settings["replay_buffer_class"] = None
    return settings
