"""Turning a log's pieces into checked transitions in the model's terms."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ndqn.logged.columns import MASKS, Piece
from sb3_ndqn.replay.checks import FLAG, REWARD, in_space
from sb3_ndqn.replay.observations import bytes_of
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.layout import Layout
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import Observation, by_key
from sb3_ndqn.transition import Transition, joined

_PIECE_BYTES = 2**21  # of observations
_MAX_PIECE_ROWS = 2**14
# A gap in a log without next masks counts as an episode's end, so many of them would make the model short-sighted.
_FEW_GAPS = 10
_MAX_SHARE_OF_GAPS = 0.05


class LogReader:
    def __init__(self, space: spaces.Space, actions: Actions, masks: Masks, layout: Layout | None) -> None:
        self._space, self._actions, self._masks, self._layout = space, actions, masks, layout
        self.piece_rows = min(max(_PIECE_BYTES // sum(map(bytes_of, by_key(space).values())), 1), _MAX_PIECE_ROWS)

    def read(self, log: Iterable[Piece]) -> Iterator[Transition]:
        """Yield the log's rows, `piece_rows` at a time. At the first fault, raise a ValueError that names its row."""
        pieces = (whole.cut(start, self.piece_rows) for whole in log for start in range(0, whole.rows, self.piece_rows))
        rows = gaps = 0
        for steps, following in pairwise(chain(map(self._checked, pieces), [None])):
            assert steps is not None
            if following is not None and (steps.masks is None) != (following.masks is None):
                raise ValueError("Some episodes of the log have action masks, and some have none. Add them separately.")
            if steps.masks is not None and steps.next_masks is None:
                next_masks = _following_masks(steps, following)
                gaps += int(np.count_nonzero(~self._actions.any_legal(next_masks) & ~steps.dones))
                steps = steps._replace(next_masks=next_masks)
            rows += len(steps.dones)
            yield steps
        if rows == 0:
            raise ValueError("The log has no rows.")
        if gaps > max(_FEW_GAPS, rows * _MAX_SHARE_OF_GAPS):
            raise ValueError(
                f"The log breaks off after {gaps:,} of its {rows:,} rows, in mid-episode. The action masks that "
                "follow those rows are unknown, so they would teach no more than their rewards. Add "
                "next_action_masks, or give the rows in the order in which they happened."
            )

    def _checked(self, piece: Piece) -> Transition:
        """The checks know no row numbers. If a piece fails them, its halves are tried until one row is left."""
        try:
            steps = self._converted(piece.fields, piece.rows)
        except ValueError as error:
            if piece.rows == 1:
                raise ValueError(f"The log has a fault in {piece.place}: {error}") from None
        else:
            if steps.masks is None and piece.unread_masks is not None:
                raise ValueError(
                    f"The log has action masks in {piece.unread_masks}, and they would be passed over. Give add_data "
                    "the keys action_masks, from before each step, and next_action_masks, from after it."
                )
            return steps
        half = piece.rows // 2
        return joined([self._checked(piece.cut(0, half)), self._checked(piece.cut(half, piece.rows))])

    def _converted(self, fields: dict[str, Any], rows: int) -> Transition:
        obs, next_obs = (self._observations(name, fields[name], rows) for name in ("observations", "next_observations"))
        taken = _numbers_of(in_space("actions", _with_tuples(fields["actions"]), self._actions.space, rows))
        actions = self._actions.from_choices(self._actions.parts.nearest(taken))
        rewards = in_space("rewards", fields["rewards"], REWARD, rows)
        terminated = in_space("terminations", fields["terminations"], FLAG, rows)
        dones = terminated | in_space("truncations", fields["truncations"], FLAG, rows)
        masks, next_masks = self._legal(MASKS[0], fields, obs, rows), self._legal(MASKS[1], fields, next_obs, rows)
        if masks is not None and not self._actions.are_legal(masks, actions).all():
            raise ValueError("it has an action that its mask forbids. A mask is true for the legal actions.")
        if next_masks is not None and masks is None:
            raise ValueError("it has next_action_masks but no action_masks. Add those too.")
        if next_masks is not None and not (self._actions.any_legal(next_masks) | dones).all():
            raise ValueError("no action is legal after it, yet the episode has not ended.")
        infos: Any = np.where(dones & ~terminated, {"TimeLimit.truncated": True}, {})  # type: ignore[call-overload]
        return Transition(obs, actions, rewards, next_obs, dones, infos, masks, next_masks)

    def _observations(self, name: str, given: Any, rows: int) -> Observation:
        return in_space(name, given if self._layout is None else self._layout(_with_tuples(given)), self._space, rows)

    def _legal(self, name: str, fields: dict[str, Any], obs: Observation, rows: int) -> np.ndarray | None:
        if name in fields:
            given = _with_tuples(fields[name])
            return self._masks.legal(np.column_stack(given) if isinstance(given, tuple) else given, rows)
        is_in_obs = self._masks.has_key and not (self._masks.source is not None and MASKS[0] in fields)
        return self._masks.in_observations(obs, rows) if is_in_obs else None


def _with_tuples(field: Any) -> Any:
    """An .npz has the parts of a Tuple under keys such as "observations/0"."""
    if not isinstance(field, dict):
        return field
    parts, numbers = {key: _with_tuples(part) for key, part in field.items()}, list(map(str, range(len(field))))
    return tuple(parts[number] for number in numbers) if parts.keys() == set(numbers) else parts


def _numbers_of(actions: Any) -> np.ndarray:
    """Lay out the parts of each action in one row."""
    if isinstance(actions, dict):
        return np.hstack([_numbers_of(part) for part in actions.values()])
    return actions.reshape(len(actions), -1)


def _following_masks(steps: Transition, following: Transition | None) -> np.ndarray:
    """A row's next mask is that of the row after it. Where the log breaks off, it is unknown, and so all false."""
    after: Any = joined([steps.take(slice(1, None)), (following or steps).take(slice(1))])
    goes_on = ~steps.dones
    goes_on[-1] &= following is not None
    for key, arrived in by_key(steps.next_obs).items():
        goes_on &= (arrived == by_key(after.obs)[key]).reshape(len(goes_on), -1).all(axis=1)
    return after.masks & goes_on[:, None]
