"""A model's zip. It has SB3's members, and its `data` holds the attributes as JSON."""

import json
import zipfile
from collections.abc import Iterable, Mapping
from typing import IO, Any

import stable_baselines3
import torch as th
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.utils import get_system_info

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.options import NETWORK_OPTIONS, OPTIONS, checked, takes_weights_of
from sb3_ndqn.config.values import reject_unknown
from sb3_ndqn.encoding.json_values import from_json, to_json
from sb3_ndqn.networks.torch_private import as_if_uncompiled
from sb3_ndqn.persistence import migrations
from sb3_ndqn.persistence.archive import DamagedFileError, check_version, open_zip, reporting_damage
from sb3_ndqn.persistence.atomic import PathOrFile, atomic_write
from sb3_ndqn.persistence.migrations import MODEL_VERSION_KEY, VERSION
from sb3_ndqn.persistence.parameters import VARIABLES
from sb3_ndqn.persistence.replay_file import write_replay
from sb3_ndqn.persistence.saved_code import OPTIMIZER, names_code
from sb3_ndqn.replay.buffer import CompressedReplayBuffer

REPLAY_MEMBER, SYSTEM_MEMBER = "replay", "system_info.txt"
_DQN_KEYS = {"target_update_interval", "exploration_final_eps", "policy_class"}
# A model builds these again, so they are neither written nor read.
_REBUILT = {"lr_schedule", "exploration_schedule", "batch_norm_stats", "batch_norm_stats_target"}


def save_model(
    model: Any, path: PathOrFile, attributes: Settings, left_out: set[str], with_state: list[str], variables: list[str]
) -> None:
    """Write the attributes that are not `left_out`, and the tensors that the last two arguments name."""
    left_out = left_out | _REBUILT | {name.partition(".")[0] for name in with_state + variables}
    members = model.get_parameters()
    members["policy"] = as_if_uncompiled(members["policy"])
    for key, withheld in model.training_run.withheld.items():
        attributes[key] = withheld.saved
        members |= {OPTIMIZER: withheld.optimizer_state} if withheld.optimizer_state else {}
    members[VARIABLES] = {name: recursive_getattr(model, name) for name in variables}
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
        archive.writestr(SYSTEM_MEMBER, get_system_info(print_info=False)[1])


class ModelFile:
    """What a zip says about its model. Reading that runs no code, and refuses what NDQN cannot load."""

    def __init__(self, file: IO[bytes], name: object) -> None:
        with open_zip(file, name, "data", verify=True) as archive:
            if "data" not in archive.namelist():
                raise ValueError(f"{name} is a zip, but not a Stable-Baselines3 model. Check the path.")
            self._data: Settings = json.loads(archive.read("data"))
        if not isinstance(self._data, dict):
            raise DamagedFileError(f"{name} is a zip, but not a Stable-Baselines3 model. Check the path.")
        self._name = name
        self.version = self._data.get(MODEL_VERSION_KEY, 0)  # 0 is SB3's DQN
        check_version(name, self.version, VERSION)
        self._implied = {} if self.version else _dqn_settings(self._data, name)

    def attributes(self, skipped: Iterable[str] = ()) -> StateDict:
        """Decode the saved attributes, in the newest layout. Whatever needs code is a `Reference` among them."""
        unread = {*_REBUILT, *skipped, *self._implied}
        return migrations.model({key: self._decoded(key) for key in self._data if key not in unread} | self._implied)

    def replacements(self, overrides: Settings, custom_objects: Settings, known: set[str]) -> Settings:
        """What the user gives in place of saved attributes."""
        reject_unknown(overrides, known | self._data.keys(), "NDQN.load")
        # SB3 skips a custom object that the zip lacks, and a zip of DQN lacks most options.
        return {key: value for key, value in custom_objects.items() if key in OPTIONS or key in self._data} | overrides

    def misfit(self, overrides: Settings) -> str | None:
        """Why the saved weights cannot be loaded with these settings, if they cannot."""
        for key, value in checked(overrides).items():
            if key not in NETWORK_OPTIONS:
                continue
            saved = self.option(key)
            # A user's class may have moved, so one can stand in for another. Its weights must still fit.
            if not takes_weights_of(key, value, saved) and not (names_code(value) and names_code(saved)):
                return (
                    f"{self._name} has the weights of a network with {key}={saved!r}, so it cannot be loaded with "
                    f"{key}={value!r}. Leave {key} out, or train a new model."
                )
        return None

    def option(self, key: str) -> Any:
        """Decode one of the options that shape the network."""
        return self._decoded(key) if key in self._data and key not in self._implied else NETWORK_OPTIONS[key]

    def is_from_gym(self, key: str) -> bool:
        """Whether that attribute is a space of OpenAI Gym."""
        saved = self._data.get(key)
        return isinstance(saved, Mapping) and saved.get(":type:", "").startswith("<class 'gym.spaces.")

    def _decoded(self, key: str) -> Any:
        with reporting_damage(self._name, also=(ValueError, TypeError, RuntimeError)):
            return from_json(self._data[key])


def saved_mask_source(file: IO[bytes], name: object) -> str | None:
    """Find where the masks came from that a zip's weights were trained with. Other algorithms' zips have none."""
    with open_zip(file, name, "data") as archive:
        if "data" not in archive.namelist() or MODEL_VERSION_KEY not in json.loads(archive.read("data")):
            return None
    return ModelFile(file, name).attributes()["_parts"]["masks"]["source"]


def _dqn_settings(data: Settings, name: object) -> Settings:
    """What DQN trains with, but does not store."""
    if not data.keys() >= _DQN_KEYS or "n_quantiles" in data:
        origin = data.get("policy_class", {}).get("__module__", "an unknown module")
        raise ValueError(f"{name} is another algorithm's model (its policy is from {origin}). Load it with that class.")
    settings = NETWORK_OPTIONS | {"double": False, "n_steps": data.get("n_steps", 1)}
    # DQN records the buffer class that it chose for itself as if the user had.
    if (data.get("replay_buffer_class") or {}).get("__module__") == "stable_baselines3.common.buffers":
        settings["replay_buffer_class"] = None
    return settings
