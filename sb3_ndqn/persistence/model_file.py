"""What a model zip says about itself, read before SB3 loads it."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from gymnasium import spaces

from sb3_ndqn.common.aliases import Settings
from sb3_ndqn.common.extensions import is_own_option
from sb3_ndqn.common.spaces import describe
from sb3_ndqn.common.values import reject_unknown
from sb3_ndqn.persistence.archive import check_version, open_zip
from sb3_ndqn.persistence.gym_spaces import read_gym_space
from sb3_ndqn.settings import NETWORK_OPTIONS, OPTIONS, checked, shape_of

VERSION = 1
VERSION_KEY = "_ndqn_format"
_DQN_KEYS = {"target_update_interval", "exploration_final_eps", "policy_class"}
_SETTINGS = {*OPTIONS, "replay_buffer_class", "replay_buffer_kwargs"}
_PICKLE = ":serialized:"


class ModelFile:
    """Refuses what NDQN cannot load."""

    def __init__(self, file: IO[bytes], name: object) -> None:
        with open_zip(file, name, "data", verify=True) as archive:
            if "data" not in archive.namelist():
                raise ValueError(f"{name} is a zip, but not a Stable-Baselines3 model. Check the path.")
            self._data: Settings = json.loads(archive.read("data"))
        self._name = name
        self._implied = {} if VERSION_KEY in self._data else _dqn_settings(self._data, name)
        check_version(name, self._data.get(VERSION_KEY, 0), VERSION)

    def settings(self, overrides: Settings, custom_objects: Settings, known: set[str]) -> Settings:
        """What the user asks for, plus what the zip was trained with but does not store."""
        reject_unknown(overrides, known | self._data.keys(), "NDQN.load")
        # SB3 skips a custom object that the zip lacks, and a zip of DQN lacks most options.
        overrides = {key: value for key, value in custom_objects.items() if key in _SETTINGS} | overrides
        if (misfit := self.misfit(overrides)) is not None:
            raise ValueError(misfit)
        return self._implied | overrides

    def misfit(self, overrides: Settings) -> str | None:
        """Why the saved weights cannot be loaded with these settings, if they cannot."""
        saved = NETWORK_OPTIONS | self._data | self._implied
        for key, value in checked(overrides).items():
            is_other = key in NETWORK_OPTIONS and shape_of(key, value) != shape_of(key, saved[key])
            if is_other and not (_is_users(value) and _is_users(saved[key])):
                return (
                    f"{self._name} has the weights of a network with {key}={saved[key]!r}, so it cannot be loaded with "
                    f"{key}={value!r}. Leave {key} out, or train a new model."
                )
        return None

    def stand_ins(self, custom_objects: Settings, env: object) -> Settings:
        """`custom_objects`, and more of them for what an old SB3 pickled and this Python cannot read."""
        # These are built again in any case, and were pickled as the bytecode of the Python that saved them.
        objects: Settings = dict.fromkeys(("lr_schedule", "exploration_schedule")) if self._implied else {}
        for key in {"observation_space", "action_space"} - custom_objects.keys():
            if self._data.get(key, {}).get(":type:", "").startswith("<class 'gym.spaces."):
                saved, present = read_gym_space(self._pickled(key)), getattr(env, key, None)
                # Gymnasium has changed the bounds of some envs, CartPole among them.
                is_alike = isinstance(present, spaces.Space) and describe(present) == describe(saved)
                objects[key] = present if is_alike else saved
        return objects | custom_objects

    @contextmanager
    def naming_missing_modules(self) -> Iterator[None]:
        try:
            yield
        except ModuleNotFoundError as error:
            if not (keys := [key for key in self._data if error.name and error.name.encode() in self._pickled(key)]):
                raise
            raise ModuleNotFoundError(
                f"{error.msg}, which {self._name} needs for its {keys[0]}. Make that module importable, or pass "
                f"another object in its place: custom_objects={{{keys[0]!r}: ...}}.",
                name=error.name,
            ) from error

    def _pickled(self, key: str) -> bytes:
        item = self._data[key]
        return base64.b64decode(item.get(_PICKLE, "")) if isinstance(item, dict) else b""


def _is_users(option: object) -> bool:
    """A user's class may have moved, so one can stand in for another. Its weights must still fit."""
    return is_own_option(option) or (isinstance(option, dict) and _PICKLE in option)


def _dqn_settings(data: Settings, name: object) -> Settings:
    if not data.keys() >= _DQN_KEYS or "n_quantiles" in data:
        origin = data.get("policy_class", {}).get("__module__", "an unknown module")
        raise ValueError(f"{name} is another algorithm's model (its policy is from {origin}). Load it with that class.")
    settings = NETWORK_OPTIONS | {"double": False, "n_steps": data.get("n_steps", 1)}
    # DQN records the buffer class that it chose for itself as if the user had.
    if (data.get("replay_buffer_class") or {}).get("__module__") == "stable_baselines3.common.buffers":
        settings["replay_buffer_class"] = None
    return settings
