"""How a table's features and actions become a model's numbers, and those its names again."""

import unicodedata
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ndqn.spaces.observations import Observation

Name = str | int | float


def plain_name(name: object) -> str:
    """Return a name as it is compared, since exports differ in case, in spacing and in how they store accents."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def as_text(value: object) -> str:
    """Spell a category as the table's reader does."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return str(int(value)) if isinstance(value, float | np.floating) and value.is_integer() else str(value).strip()


class Coding(NamedTuple):
    """A row of features holds the `numbers`, and then the place of each category in its column's list."""

    numbers: list[str]
    categories: dict[str, list[str]]
    action_names: list[Name]

    @property
    def columns(self) -> list[str]:
        return [*self.numbers, *self.categories]

    @property
    def observation_space(self) -> spaces.Space:
        numbers = spaces.Box(-np.inf, np.inf, (len(self.numbers),))
        if not self.categories:
            return numbers
        parts: dict[str, spaces.Space] = {"numbers": numbers} if self.numbers else {}
        return spaces.Dict(parts | {"categories": spaces.MultiDiscrete(list(map(len, self.categories.values())))})

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(len(self.action_names))

    def observations(self, features: np.ndarray) -> Observation:
        """Turn one row of features, or a batch, into the form of `observation_space`."""
        if not self.categories:
            return features
        numbers, codes = np.split(features, [len(self.numbers)], axis=-1)
        return ({"numbers": numbers} if self.numbers else {}) | {"categories": codes.astype(np.int64)}

    def observation(self, row: Any) -> Observation:
        """Turn a user's row, with a value for each column's name, into the form of `observation_space`."""
        if not (isinstance(row, Mapping) or hasattr(row, "to_dict")):
            raise ValueError(f"This model takes a dict with the keys {self.columns}. Got {row!r:.100}.")
        given = {plain_name(name): value for name, value in row.items()}
        if missing := [name for name in self.columns if plain_name(name) not in given]:
            raise ValueError(f"The row lacks {missing}. It needs a value for each of {self.columns}.")
        numbers = [_number(name, given[plain_name(name)]) for name in self.numbers]
        codes = [self._code(name, given[plain_name(name)]) for name in self.categories]
        return self.observations(np.array([*numbers, *codes], np.float32))

    def action(self, index: int) -> Name:
        return self.action_names[index]

    def features_from(self, other: "Coding", features: np.ndarray) -> np.ndarray:
        """Convert rows of features from another table's coding, whose columns and categories may lie otherwise."""
        if other.columns == self.columns and other.categories == self.categories:
            return features
        places = {plain_name(name): place for place, name in enumerate(other.columns)}
        columns = []
        for name in self.columns:
            place = places.get(plain_name(name))
            if place is None or (other.columns[place] in other.categories) != (name in self.categories):
                kind = "categories" if name in self.categories else "observations"
                raise ValueError(
                    f"The model takes the numbers {self.numbers} and the categories {list(self.categories)}, and the "
                    f"table has {other.numbers} and {list(other.categories)}. Read it with {name!r} among its {kind}."
                )
            column = features[:, place]
            if name in self.categories:
                codes = np.array([self._code(name, value) for value in other.categories[other.columns[place]]])
                column = codes[column.astype(np.int64)]
            columns.append(column)
        return np.column_stack(columns).astype(np.float32)

    def actions_from(self, other: "Coding") -> np.ndarray:
        """Return the index here of each of another table's actions, or -1 for one that is not here."""
        places = {plain_name(as_text(name)): place for place, name in enumerate(self.action_names)}
        return np.array([places.get(plain_name(as_text(name)), -1) for name in other.action_names])

    def _code(self, column: str, value: object) -> int:
        known = list(map(plain_name, self.categories[column]))
        if (text := plain_name(as_text(value))) not in known:
            nearest = get_close_matches(as_text(value), self.categories[column], n=5, cutoff=0)
            raise ValueError(
                f"The model never saw {value!r} in the column {column!r}, and has no answer for it. The nearest that "
                f"it knows are {nearest}. Use one of those, or train on a table that has it."
            )
        return known.index(text)


def _number(column: str, value: Any) -> float:
    try:
        if np.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise ValueError(f"The column {column!r} needs a finite number. Got {value!r}.")
