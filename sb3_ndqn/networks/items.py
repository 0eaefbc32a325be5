"""One network for all rows of a table. B is the batch, R the rows, and W the width of their features."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.options import DEFAULT
from sb3_ndqn.networks.coders import Coder, Columns, TableRows
from sb3_ndqn.networks.layers import ShapedTorso, dense_block
from sb3_ndqn.networks.operations import Operations, side_by_side
from sb3_ndqn.networks.streams import dueling_q, make_stream
from sb3_ndqn.spaces.masks import mask_keys
from sb3_ndqn.spaces.observations import by_key
from sb3_ndqn.spaces.tables import tables_in


class RowFeatures(NamedTuple):
    """What `ItemsTorso` gives if the actions pick rows: tensors, or the names of operations."""

    summary: Any  # [B, features_dim]
    rows: Any  # [B, R, W]


class RowPooling(nn.Module):
    """Summarises the rows that are present by each column's mean and maximum. Without any, those are 0."""

    def forward(self, rows: Tensor, present: Tensor) -> Tensor:
        """[B, R, W], [B, R, 1] -> [B, 2 * W]."""
        counts = (is_present := present != 0).sum(dim=1)
        means = rows.where(is_present, 0).sum(dim=1) / counts.clamp(min=1)
        highest = rows.where(is_present, -th.inf).max(dim=1).values
        return th.cat([means, highest.where(counts > 0, 0)], dim=1)

    def state_operations(self, operations: Operations, rows: str, present: str) -> str:
        return operations.add("pool", rows, present)


class _Table(nn.Module):
    """Reads one table, whose columns may come from several parts of the observation."""

    def __init__(self, widths: dict[str, int], flagged: list[str], width: int) -> None:
        super().__init__()
        self.widths = widths  # the columns of each part
        self.flagged = flagged  # the parts whose last column flags the rows in use
        inputs = sum(widths.values())
        self.each = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.pooling = RowPooling()

    def forward(self, parts: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the features of the rows, and their summary."""
        present = sum(parts[key][..., -1:] for key in self.flagged)
        batch, count, _ = parts[self.flagged[0]].shape
        columns = [parts[key].reshape(batch, -1, width)[:, :count] for key, width in self.widths.items()]
        rows = self.each(th.cat(columns, dim=2))
        return rows, self.pooling(rows, present)  # type: ignore[arg-type]

    def stated(self, operations: Operations, flat: str, places: dict[str, np.ndarray]) -> tuple[str, str]:
        """State `forward`. `places` says where in `flat` the numbers of each part lie."""
        count = len(places[self.flagged[0]]) // self.widths[self.flagged[0]]
        tables = {key: places[key].reshape(-1, width)[:count] for key, width in self.widths.items()}
        present, *more = (_taken(operations, flat, tables[key][:, -1:]) for key in self.flagged)
        for flags in more:
            present = operations.add("add", present, flags)
        rows = operations.chain(self.each, _taken(operations, flat, np.hstack(list(tables.values()))))
        return rows, self.pooling.state_operations(operations, rows, present)


class ItemsTorso(ShapedTorso):
    """`torso="items"`: one small network reads each row of a table, and another sums up all rows and other features.

    :param observation_space: A table, which is a Box with two axes, or a Dict that holds some
    :param action_space: The flat actions, which may pick from one of the tables
    :param width: The features of each row
    :param features_dim: The features of the summary
    """

    hidden: ClassVar[list[int]] = []

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, width: int = 32, features_dim: int = 64
    ) -> None:
        super().__init__(observation_space, features_dim)
        self.width = width
        self.tables = tables = tables_in(observation_space, action_space)
        if not (groups := [keys for keys in (tables.picked, *zip(tables.pooled)) if keys]):
            raise ValueError(
                f'torso="items" needs a table: a Box with a row for each item, alone or in a Dict. '
                f"The observations are {observation_space}."
            )
        parts = by_key(observation_space)
        masks = mask_keys(observation_space)
        self._flagged = [
            key for keys in groups for key in keys if isinstance(parts[key], spaces.Box) and key not in masks
        ]
        self.readers = nn.ModuleList(self._reader(keys) for keys in groups)
        self.globals = [key for key in parts if key not in tables.picked + tables.pooled]
        inputs = 2 * width * len(groups) + sum(spaces.flatdim(parts[key]) for key in self.globals)
        self.summary = dense_block(inputs, features_dim)

    def coders(self, is_scaled: bool) -> dict[str, Coder]:
        masks = mask_keys(self._observation_space)
        boxes = {key: part for key, part in by_key(self._observation_space).items() if isinstance(part, spaces.Box)}
        return {
            key: TableRows(part, is_scaled) if key in self._flagged else Columns(spaces.flatdim(part), is_scaled)
            for key, part in boxes.items()
            if key not in masks
        }

    def forward(self, observations: PyTorchObs) -> Any:
        parts = by_key(observations)
        rows, pooled = zip(*(reader(parts) for reader in self.readers), strict=True)
        others = [parts[key].reshape(len(pooled[0]), -1) for key in self.globals]
        summary = self.summary(th.cat([*pooled, *others], dim=1))
        return RowFeatures(summary, rows[0]) if self.tables.picked else summary

    def state_operations(self, operations: Operations, source: str) -> Any:
        places = dict(self._places())
        flat = operations.add("join", *places)
        readers: Any = self.readers
        rows, pooled = zip(*(reader.stated(operations, flat, places) for reader in readers), strict=True)
        others = [_taken(operations, flat, places[key][None]) for key in self.globals]
        summary = operations.chain(self.summary, operations.add("arrange", *pooled, *others, layer=side_by_side))
        return RowFeatures(summary, rows[0]) if self.tables.picked else summary

    def _reader(self, keys: tuple[str, ...]) -> _Table:
        parts, flagged = by_key(self._observation_space), [key for key in keys if key in self._flagged]
        widths = {key: math.prod(parts[key].shape[1:]) + (key in flagged) for key in keys}
        masks = dict.fromkeys(set(mask_keys(self._observation_space)) & set(keys), self.tables.choices)
        return _Table(widths | masks, flagged, self.width)

    def _places(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield where the numbers of each part lie, once all parts are coded and laid end to end."""
        start = 0
        for key, part in by_key(self._observation_space).items():
            stop = start + spaces.flatdim(part) + (part.shape[0] if key in self._flagged else 0)
            yield key, np.arange(start, stop)
            start = stop


class RowStreams(nn.Module):
    """Values each row beside the summary, as an advantage over the state's value. Extra actions read the summary."""

    def __init__(self, torso: ItemsTorso, hidden: list[int], activation: type[nn.Module]) -> None:
        super().__init__()
        self.tables = tables = torso.tables
        summary, width = torso.features_dim, torso.width
        self.value = make_stream(summary, hidden, 1, None, activation)  # the first, as `convert_outputs` expects
        self.own = nn.Linear(width, width)
        self.context = nn.Linear(summary, width)
        self.advantage = make_stream(width, hidden, tables.choices, None, activation)
        self.extra = (
            make_stream(summary, hidden, tables.extra_actions, None, activation) if tables.extra_actions else None
        )

    def forward(self, features: RowFeatures) -> Tensor:
        summary, rows = features
        value = self.value(summary)
        advantages = self.advantage((self.own(rows) + self.context(summary)[:, None]).relu())
        if self.tables.choices > 1:
            return dueling_q(value[:, None], advantages).flatten(1)
        extras = [] if self.extra is None else [self.extra(summary)]
        return dueling_q(value, th.cat([advantages.flatten(1), *extras], dim=1))

    def state_operations(self, operations: Operations, features: RowFeatures) -> str:
        summary, rows = features
        both = operations.add("add", operations.apply(self.own, rows), operations.apply(self.context, summary))
        by_row = operations.chain(self.advantage, operations.add("relu", both))
        extras = [] if self.extra is None else [operations.chain(self.extra, summary)]
        advantages = operations.add("arrange", by_row, *extras, layer=_in_one_row)
        branches = [self.tables.choices] * self.tables.rows if self.tables.choices > 1 else None
        return operations.add("dueling", advantages, operations.chain(self.value, summary), layer=branches)


def against_picking_rows(options: Settings) -> str | None:
    """Name an option that `RowStreams` cannot follow, if there is one."""
    names = "dueling", "head", "noisy", "ensemble", "recurrent"
    return next((name for name in names if options[name] != getattr(DEFAULT, name)), None)


def _taken(operations: Operations, flat: str, places: np.ndarray) -> str:
    """State the table of the numbers that lie at these places of a flat row."""
    return operations.add("arrange", flat, layer=partial(np.take, indices=places))


def _in_one_row(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.ravel() for part in parts])[None]
