"""One ALE emulator, which loads its ROM as seldom as it can, and saves its state."""

import pickle
from collections.abc import Callable

import ale_py
import numpy as np
from ale_py import Action, ALEInterface, ALEState, LoggerMode, roms

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.envs.atari.rules import GameRules


def dump_ale_state(state: ALEState | None) -> StateDict:
    """Return ALE's state as bytes, with the version of ale-py that can read them."""
    return {"version": ale_py.__version__, "state": pickle.dumps(state)}


def load_ale_state(ale: ALEInterface, saved: StateDict, load_rom: Callable[[], None]) -> None:
    """Restore what `dump_ale_state` gave, or raise a ValueError and leave the emulator ready for a new game."""
    # ALE checks no format. It would take bytes of another for the lengths of strings, and ask for gigabytes.
    if saved["version"] != ale_py.__version__:
        raise ValueError(f"ale-py was {saved['version']} and is now {ale_py.__version__}")
    try:
        ale.restoreState(pickle.loads(saved["state"]))
    except Exception as error:  # errors of C++ arrive as all kinds
        load_rom()
        raise ValueError("ale-py cannot read the emulator's state") from error


class Emulator:
    """ALE under the game's rules. With sticky actions, which ALE's state lacks, it saves a game's start and moves."""

    def __init__(self, rules: GameRules) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ALEInterface()
        self.ale.setFloat("repeat_action_probability", rules.repeat_action_probability)
        if rules.max_num_frames_per_episode is not None:
            self.ale.setInt("max_num_frames_per_episode", rules.max_num_frames_per_episode)
        self._rules = rules
        self._is_sticky = rules.repeat_action_probability > 0
        self.act: Callable[[Action], int] = self._act_and_note if self._is_sticky else self.ale.act
        self.actions: list[Action] = []  # empty until the ROM is loaded
        self.has_played = False
        self._start: ALEState | None = None
        self._moves = bytearray()

    def load(self) -> None:
        self.ale.loadROM(roms.get_rom_path(self._rules.game))  # type: ignore[arg-type]
        self._choose("mode", self._rules.mode, self.ale.getAvailableModes(), self.ale.setMode)
        self._choose("difficulty", self._rules.difficulty, self.ale.getAvailableDifficulties(), self.ale.setDifficulty)
        self.actions = self.ale.getLegalActionSet() if self._rules.full_action_space else self.ale.getMinimalActionSet()
        self.has_played = False

    def seed(self, seed: np.uint32) -> None:
        """Seed the sticky actions. ALE reads its seed only as it loads the ROM."""
        self.ale.setInt("random_seed", int(seed.astype(np.int32)))
        if self._is_sticky or self.has_played:
            self.load()

    def reset(self) -> None:
        if not self.actions:
            self.load()
        if self._is_sticky:
            self._start, self._moves = self.ale.cloneState(include_rng=True), bytearray()
        self.ale.reset_game()
        self.has_played = True

    def state_dict(self) -> StateDict:
        start = self._start if self._is_sticky else self.ale.cloneState(include_rng=True)
        return {"start": dump_ale_state(start), "moves": bytes(self._moves)}

    def load_state_dict(self, state: StateDict) -> None:
        if not self.actions:
            self.load()
        load_ale_state(self.ale, state["start"], self.load)
        self.has_played = True
        if self._is_sticky:
            self.reset()
            for move in state["moves"]:
                self.act(Action(move))

    def _choose(self, name: str, value: int | None, choices: list[int], choose: Callable[[int], None]) -> None:
        if value in choices:
            choose(value)
        elif value is not None:
            raise ValueError(f"The {name} of {self._rules.game} must be one of {choices}. Got {value!r}.")

    def _act_and_note(self, action: Action) -> int:
        self._moves.append(action.value)
        return self.ale.act(action)
