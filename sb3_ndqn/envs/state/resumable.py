"""Saving and restoring one env with its wrappers."""

from typing import Any

import cloudpickle
import gymnasium as gym
from ale_py import AtariEnv

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.encoding.references import unpickle
from sb3_ndqn.envs.atari.emulator import dump_ale_state, load_ale_state
from sb3_ndqn.envs.games.self_play import SelfPlayEnv
from sb3_ndqn.envs.state.attributes import dump_what_pickles, load_attributes
from sb3_ndqn.envs.state.edits import Build, Differences, Stack
from sb3_ndqn.envs.state.monitor_files import dump_monitors, forgive_writers, load_monitors

# These keep their whole state in attributes. Another env's attributes may only point into a simulator.
_PLAIN_ENVS = ("gymnasium.envs.classic_control.", "gymnasium.envs.toy_text.", "sb3_ndqn.envs.sparse")


class ResumableEnv(gym.Wrapper):
    """Lets snapshots reach an env in a SubprocVecEnv. It must be the outermost wrapper.

    Failures are returned and not raised, as an exception would end the worker.
    """

    def fingerprint_env(self) -> list[StateDict]:
        """Describe how the env and its wrappers stand, so that a resume can tell which settings were edited."""
        return self._stack().fingerprints()

    def capture_env(self) -> tuple[StateDict, str | None]:
        """Return all that can be saved, and the obstacle if that is not everything."""
        layers = self._layers()
        state: StateDict = {"monitors": dump_monitors(layers), "own": None, "emulator": None}
        try:
            state |= self._dump_base()
        except Exception as error:  # a user's state_dict can raise anything
            state["attributes"], _ = dump_what_pickles(layers[:-1], layers, links=list(vars(self._base).values()))
            return state, f"{type(self._base).__name__} cannot save its state ({error})"
        state["attributes"], obstacle = dump_what_pickles(layers if self._is_plain else layers[:-1], layers)
        return state, obstacle

    def restore_monitors(self, monitors: list[StateDict]) -> None:
        """Write the Monitor files again as a snapshot has them."""
        load_monitors(self._layers(), monitors)

    def forgive_monitors(self) -> None:
        """Make a Monitor file that cannot be written a warning."""
        forgive_writers(self._layers())

    def restore_env(self, state: StateDict, then: list[Build], now: list[Build]) -> tuple[Differences, str | None]:
        """Return what the program has built otherwise than the snapshot's run did, and the obstacle if there is one."""
        layers, base = self._layers(), self._base
        found = Differences([], [])
        try:
            with self._stack().keeping_edits(then, now) as found:
                if state["attributes"] is not None:
                    load_attributes(layers, layers, state["attributes"])
                if state["own"] is not None:
                    base.np_random, own = unpickle(state["own"])
                    base.load_state_dict(own)
            if state["emulator"] is not None:
                # ALE's state would bring back the old mode and difficulty.
                if any(name.startswith(f"{type(base).__name__}.") for name in found.edited):
                    raise ValueError("its arguments have changed")
                load_ale_state(base.ale, state["emulator"], base.load_game)
        except Exception as error:
            return found, f"{type(base).__name__} cannot restore its state ({error})"
        return found, None

    @property
    def _base(self) -> Any:
        return self.unwrapped

    @property
    def _saves_itself(self) -> bool:
        return hasattr(self._base, "state_dict") and hasattr(self._base, "load_state_dict")

    @property
    def _is_plain(self) -> bool:
        """Whether the attributes of the innermost env are saved, as those of wrappers are."""
        is_atari = isinstance(self._base, AtariEnv)  # type: ignore[misc]
        return (is_atari or type(self._base).__module__.startswith(_PLAIN_ENVS)) and not self._saves_itself

    def _dump_base(self) -> StateDict:
        """The part of the innermost env's state that is not in its attributes."""
        base = self._base
        if self._saves_itself:
            return {"own": cloudpickle.dumps((base.np_random, base.state_dict()))}
        if not self._is_plain:
            raise TypeError("it has no state_dict and load_state_dict methods")
        if not isinstance(base, AtariEnv):  # type: ignore[misc]
            return {}
        if base.ale.getFloat("repeat_action_probability") > 0:
            raise TypeError("ALE does not save the action that is sticking")
        return {"emulator": dump_ale_state(base.ale.cloneState(include_rng=True))}

    def _stack(self) -> Stack:
        *wrappers, base = layers = self._layers()
        if self._is_plain:
            return Stack(layers)
        self_saving = [base]
        game = base.game if isinstance(base, SelfPlayEnv) else None
        while game is not None:
            self_saving.append(game)
            game = None if game is game.unwrapped else game.env
        return Stack(wrappers, self_saving)

    def _layers(self) -> list[Any]:
        layers = [self.env]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        return layers
