"""What a model keeps of the table that it was made from."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from gymnasium import spaces

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.logged.tables.coding import Coding
from sb3_ndqn.logged.tables.table import KEYS, Table

_MOST_KEYS_KEPT = 20_000


@dataclass
class Provenance:
    """A model's columns and names, and enough of its episodes' keys to tell whether another table has them too."""

    coding: Coding
    arguments: Settings  # those of `read_table` that name the columns
    reached: float = 0.0  # the share of all keys below which it may have learnt from an episode
    keys: list[int] | None = field(default_factory=list)  # of those that it has learnt from, unless they are too many
    chosen: Settings | None = None  # by the tryouts of "auto"

    @classmethod
    def for_spaces(cls, table: Table, observations: spaces.Space, actions: spaces.Space) -> Self:
        """Describe a model that was made for an env, whose numbers the table must hold as they are."""
        names = table.action_names
        fits = isinstance(observations, spaces.Box) and observations.shape == (len(table.coding.numbers),)
        if table.coding.categories or not fits or not isinstance(actions, spaces.Discrete):
            raise ValueError(
                f"The model takes {observations} and acts in {actions}. A table suits a Box with a number for each of "
                f"its observations, {table.coding.columns}, and a Discrete. Make the model with NDQN.from_data."
            )
        if not all(isinstance(name, int) for name in names):
            raise ValueError(f"The model knows its actions by number, and the table has {names}. Number them.")
        numbered = [int(actions.start) + index for index in range(actions.n)]
        return cls(Coding(table.coding.numbers, {}, list(numbered)), table.arguments)

    def note_learning(self, table: Table) -> None:
        self.reached = max(self.reached, float(table.keys[-1] + 1) / KEYS)
        is_listed = self.keys is not None and len(self.keys) + table.episodes <= _MOST_KEYS_KEPT
        self.keys = sorted({*(self.keys or ()), *table.keys.tolist()}) if is_listed else None

    def unseen(self, table: Table) -> Table:
        """Return episodes that the model has not learnt from: all, if the table is known to be wholly new."""
        is_new = self.keys is not None and not np.isin(table.keys, self.keys).any()
        return table if is_new else table.share(self.reached, 1)

    def state_dict(self) -> StateDict:
        return vars(self) | {"coding": self.coding._asdict()}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        return cls(Coding(**state["coding"]), **{key: value for key, value in state.items() if key != "coding"})
