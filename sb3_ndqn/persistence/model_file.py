"""What a model zip says about itself, read before anything in it is unpickled."""

import json
import zipfile
from typing import IO

from sb3_ndqn.common.aliases import Settings
from sb3_ndqn.common.extensions import is_own_option
from sb3_ndqn.common.values import reject_unknown
from sb3_ndqn.persistence.archive import check_version, reporting_damage
from sb3_ndqn.settings import NETWORK_OPTIONS, checked

VERSION = 1
VERSION_KEY = "_ndqn_format"
_DQN_KEYS = {"target_update_interval", "exploration_final_eps", "policy_class"}


def settings_for_loading(file: IO[bytes], name: object, overrides: Settings, known: set[str]) -> Settings:
    """`overrides`, plus what the zip was trained with but does not store. Refuses what NDQN cannot load."""
    data = _read_data(file, name)
    reject_unknown(overrides, known | data.keys(), "NDQN.load")
    implied = {} if VERSION_KEY in data else _dqn_settings(data, name)
    check_version(name, data.get(VERSION_KEY, 0), VERSION)
    saved = NETWORK_OPTIONS | data | implied
    for key, value in checked(overrides).items():
        if key in NETWORK_OPTIONS and value != saved[key] and not (_is_users(value) and _is_users(saved[key])):
            raise ValueError(
                f"{name} has the weights of a network with {key}={saved[key]!r}, so it cannot be loaded with "
                f"{key}={value!r}. Leave {key} out, or train a new model."
            )
    return implied | overrides


def _is_users(option: object) -> bool:
    """A user's class may have moved, so one can stand in for another. Its weights must still fit."""
    return is_own_option(option) or (isinstance(option, dict) and ":serialized:" in option)


def _read_data(file: IO[bytes], name: object) -> Settings:
    with reporting_damage(name), zipfile.ZipFile(file) as archive:
        if (damaged := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"wrong checksum for {damaged}")
        if "data" not in archive.namelist():
            raise ValueError(f"{name} is a zip, but not a Stable-Baselines3 model. Check the path.")
        return json.loads(archive.read("data"))


def _dqn_settings(data: Settings, name: object) -> Settings:
    if not data.keys() >= _DQN_KEYS or "n_quantiles" in data:
        origin = data.get("policy_class", {}).get("__module__", "an unknown module")
        raise ValueError(f"{name} is another algorithm's model (its policy is from {origin}). Load it with that class.")
    settings = NETWORK_OPTIONS | {"double": False, "n_steps": data.get("n_steps", 1)}
    # DQN records the buffer class that it chose for itself as if the user had.
    if (data.get("replay_buffer_class") or {}).get("__module__") == "stable_baselines3.common.buffers":
        settings["replay_buffer_class"] = None
    return settings
