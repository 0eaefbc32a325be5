"""Atari from a ROM file."""

from pathlib import Path
from typing import Any

import gymnasium as gym
from ale_py import ALEInterface, AtariEnv

_MAX_ROM_BYTES = 2**20


class RomAtariEnv(AtariEnv):  # the Zoo knows Atari by "AtariEnv" in the entry point
    """Takes AtariEnv's arguments, with the path of a `.bin` file in place of `game`."""

    def __init__(self, rom: str | None = None, **kwargs: Any) -> None:
        if rom is None:
            raise ValueError("ndqn/AtariRom-v0 needs a ROM file. In the Zoo, add: --env-kwargs \"rom:'game.bin'\"")
        self._rom = Path(rom).expanduser().resolve()
        if not self._rom.is_file():
            raise FileNotFoundError(f"There is no ROM file at {self._rom}. Give its path as the env argument rom.")
        # ALE would end the process.
        game = 0 < self._rom.stat().st_size <= _MAX_ROM_BYTES and ALEInterface.isSupportedROM(self._rom)
        if not game:
            raise ValueError(
                f"{self._rom} is not a ROM that ALE knows, and it can read the score only of those. "
                "Use an unzipped, unchanged copy of one of its games."
            )
        super().__init__(game, **kwargs)
        gym.utils.EzPickle.__init__(self, str(self._rom), **kwargs)

    def load_game(self) -> None:
        self.ale.loadROM(self._rom)
        if self._game_mode is not None:
            self.ale.setMode(self._game_mode)
        if self._game_difficulty is not None:
            self.ale.setDifficulty(self._game_difficulty)


gym.register(
    "ndqn/AtariRom-v0",
    f"{__name__}:RomAtariEnv",
    kwargs={"frameskip": 1, "repeat_action_probability": 0.0, "max_num_frames_per_episode": 108_000},
)
