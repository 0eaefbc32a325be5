"""Giving the two seats of a game the same spaces, masks included."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ndqn.envs.games.pettingzoo_games import Game
from sb3_ndqn.spaces.fitting import UnsupportedEnvError
from sb3_ndqn.spaces.masks import NAMES, flags_in, with_changed_masks


def pad_seats(aec_env: Game) -> Game:
    """Return a PettingZoo game in which both players have the larger one's spaces, as `SelfPlayEnv` needs.

    Arrays get zeros at the end of each axis, also within a Dict. Action masks forbid the actions that a player lacks.

    :param aec_env: The game, as an `AECEnv` with Discrete actions
    """
    from pettingzoo.utils.wrappers import PadActionSpaceV1  # PettingZoo is optional

    class PaddedSeats(PadActionSpaceV1):
        def __init__(self, env: Game) -> None:
            super().__init__(env)
            own_spaces = [env.observation_space(player) for player in env.possible_agents]
            self._shared_space = _shared(own_spaces, int(self.action_space(env.possible_agents[0]).n))

        def observation_space(self, agent: Any) -> spaces.Space:
            return self._shared_space

        def observe(self, agent: Any) -> Any:
            observation = self.env.observe(agent)
            return None if observation is None else _padded(self._masks_padded(observation, agent), self._shared_space)

        @property
        def infos(self) -> dict[Any, dict[str, Any]]:
            return {agent: self._masks_padded(info, agent) for agent, info in self.env.infos.items()}

        def _masks_padded(self, entries: Any, agent: Any) -> Any:
            return with_changed_masks(entries, lambda mask: padded_mask(self, agent, mask).astype(np.int8))

    return PaddedSeats(aec_env)


def padded_mask(game: Game, player: Any, mask: object) -> np.ndarray:
    """Return a player's flags for all the game's actions. PettingZoo's PadActionSpaceV1 leaves masks short."""
    flags, shared = flags_in(mask), game.action_space(player)
    own = game.unwrapped.action_space(player) if isinstance(shared, spaces.Discrete) else None
    if not (isinstance(own, spaces.Discrete) and len(flags) == own.n < shared.n):
        return flags
    before = int(own.start - shared.start)
    return np.pad(flags, (before, int(shared.n) - len(flags) - before))


def _shared(own: list[Any], actions: int) -> spaces.Space:
    """Return the smallest space that holds each of these once it is padded."""
    first = own[0]
    if all(isinstance(space, spaces.Dict) and space.keys() == first.keys() for space in own):
        mask_space = spaces.Box(0, 1, (actions,), np.int8)
        return spaces.Dict(
            {key: mask_space if key in NAMES else _shared([space[key] for space in own], actions) for key in first}
        )
    if all(space == first for space in own):
        return first
    if all(isinstance(space, spaces.Discrete) for space in own):
        start = min(space.start for space in own)
        return spaces.Discrete(max(space.start + space.n for space in own) - start, start=start)
    boxes = [spaces.Box(0, 1, each.shape, each.dtype) if isinstance(each, spaces.MultiBinary) else each for each in own]
    if all(isinstance(box, spaces.Box) for box in boxes) and len({(len(box.shape), box.dtype) for box in boxes}) == 1:
        shape = np.max([box.shape for box in boxes], axis=0).tolist()
        low = np.min([_with_zeros(box.low, shape) for box in boxes], axis=0)
        high = np.max([_with_zeros(box.high, shape) for box in boxes], axis=0)
        return spaces.Box(low, high, dtype=first.dtype)
    raise UnsupportedEnvError(
        f"Padding cannot make one space of {own}. Give the players the same keys, axes and types."
    )


def _padded(value: Any, space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _padded(value[key], part) for key, part in space.items()}
    return _with_zeros(np.asarray(value), space.shape) if isinstance(space, spaces.Box) else value


def _with_zeros(values: np.ndarray, shape: Any) -> np.ndarray:
    return np.pad(values, [(0, wanted - size) for wanted, size in zip(shape, values.shape, strict=True)])
