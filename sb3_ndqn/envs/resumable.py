"""Saving and restoring one env with its wrappers."""

import pickle
from typing import Any

import cloudpickle
import gymnasium as gym
from ale_py import AtariEnv

from sb3_ndqn.common.aliases import StateDict
from sb3_ndqn.envs.attributes import dump_attributes, dump_monitors, forgive_writers, load_attributes, load_monitors

# These keep their whole state in attributes. Another env's attributes may only point into a simulator.
_PLAIN_ENVS = ("gymnasium.envs.classic_control.", "gymnasium.envs.toy_text.", "sb3_ndqn.envs.sparse")


class ResumableEnv(gym.Wrapper):
    """Lets snapshots reach an env in a SubprocVecEnv. It must be the outermost wrapper.

    Failures are returned and not raised, as an exception would end the worker.
    """

    def capture_env(self) -> StateDict:
        """The Monitor rows, and either the "state" or the "obstacle" to saving it."""
        captured: StateDict = {"monitors": dump_monitors(self._layers())}
        try:
            return captured | {"state": self._state()}
        except Exception as error:  # pickling a user's wrapper can raise anything
            return captured | {"obstacle": f"{type(self.unwrapped).__name__} cannot save its state ({error})"}

    def restore_monitors(self, monitors: list[StateDict]) -> None:
        load_monitors(self._layers(), monitors)

    def forgive_monitors(self) -> None:
        forgive_writers(self._layers())

    def restore_env(self, state: StateDict) -> str | None:
        """Returns the obstacle, if there is one."""
        layers, base = self._layers(), self._base
        try:
            load_attributes(layers[:-1] if "own" in state else layers, layers, state["attributes"])
            if "own" in state:
                base.np_random, own = pickle.loads(state["own"])
                base.load_state_dict(own)
            if "emulator" in state:
                base.ale.restoreState(pickle.loads(state["emulator"]))
        except Exception as error:
            return f"{type(base).__name__} cannot restore its state ({error})"
        return None

    @property
    def _base(self) -> Any:
        return self.unwrapped

    def _state(self) -> dict[str, bytes]:
        layers, base = self._layers(), self._base
        if hasattr(base, "state_dict") and hasattr(base, "load_state_dict"):
            own = cloudpickle.dumps((base.np_random, base.state_dict()))
            return {"attributes": dump_attributes(layers[:-1], layers), "own": own}
        if type(base).__module__.startswith(_PLAIN_ENVS):
            return {"attributes": dump_attributes(layers, layers)}
        if not isinstance(base, AtariEnv):  # type: ignore[misc]
            raise TypeError("it has no state_dict and load_state_dict methods")
        if base.ale.getFloat("repeat_action_probability") > 0:
            raise TypeError("ALE does not save the action that is sticking")
        emulator = pickle.dumps(base.ale.cloneState(include_rng=True))
        return {"attributes": dump_attributes(layers, layers), "emulator": emulator}

    def _layers(self) -> list[Any]:
        layers = [self.env]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        return layers
