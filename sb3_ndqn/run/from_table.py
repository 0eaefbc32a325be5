"""A model and a table: making one from the other, and estimating what the model would have earned there."""

from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

from sb3_ndqn.config.options import DEFAULTS
from sb3_ndqn.config.values import Range, check
from sb3_ndqn.estimation.estimate import MOST_ROWS, Estimate, Estimator
from sb3_ndqn.logged.tables.provenance import Provenance
from sb3_ndqn.logged.tables.table import Table
from sb3_ndqn.run.run import Run

HELD_OUT = 0.25
_ROWS_PER_PREDICTION = 4096
AnyModel = TypeVar("AnyModel")


class Choosing(NamedTuple):
    """What a model does in each row of a table."""

    choices: np.ndarray  # indices into the table's action names, or -1 for an action that the table lacks
    hints: np.ndarray


def from_data(cls: type[AnyModel], data: Table, *, held_out: float = HELD_OUT, **options: Any) -> AnyModel:
    """Make a model for a table from `read_table`, and add the table's episodes to its replay.

    :param held_out: The share of the episodes that is kept from training, so that `estimate_return` can be honest
    :param options: Any arguments of `from_spaces`. The policy is "auto", and the replay is made large enough.
    """
    _require_table(data, "from_data")
    learnt = data.share(0, 1 - check(Annotated[float, Range(0, 0.9)], "held_out", held_out))
    if not learnt.episodes:
        raise ValueError(f"All of the table's {data.episodes} episodes would be held out. Pass held_out=0.")
    if len(learnt) == np.count_nonzero(learnt.are_cut):
        raise ValueError("Each episode is one row that was cut off, so nothing shows where a row led. Pass ended=True.")
    options = {"buffer_size": max(len(learnt), DEFAULTS["buffer_size"])} | options
    model = cls.from_spaces(data.coding.observation_space, data.coding.action_space, **options)  # type: ignore[attr-defined]
    model.training_run.provenance = Provenance(data.coding, data.arguments)
    return model.add_data(learnt)  # type: ignore[no-any-return]


def estimate_return(self: Any, data: Table) -> Estimate:
    """Estimate what the model would have earned in an episode of a table from `read_table`.

    Episodes that the model has learnt from are left out, as they would flatter it.
    """
    unseen = unseen_part(self.training_run, data)
    estimator = Estimator(unseen.load(), unseen.coding)
    return estimator.estimate(*choosing(self, unseen, estimator.episodes.features))


def unseen_part(run: Run, data: Table) -> Table:
    """Return as many of the episodes that the model has not learnt from as an estimate takes."""
    _require_table(data, "estimate_return")
    if run.config.recurrent:
        raise ValueError("estimate_return values choices that depend on one row, and this model is recurrent.")
    run.record.require_no_normalization("estimate_return")
    if not (unseen := run.provenance_for(data).unseen(data)).episodes:
        raise ValueError("The model has learnt from all of this table. Give another, or hold some out with from_data.")
    return unseen.sample(MOST_ROWS)


def choosing(model: Any, table: Table, features: np.ndarray) -> Choosing:
    run: Run = model.training_run
    own = run.provenance_for(table).coding
    pieces = np.array_split(own.features_from(table.coding, features), len(features) // _ROWS_PER_PREDICTION + 1)
    batches = list(map(own.observations, pieces))
    actions = np.concatenate([model.predict(obs, deterministic=True)[0] for obs in batches]) - run.actions.first
    q_values = np.concatenate([model.q_values(obs) for obs in batches])
    best = q_values.max(axis=1)
    hints = np.column_stack([best, best - q_values.mean(axis=1)])
    return Choosing(table.coding.actions_from(own)[actions], hints)


def _require_table(data: object, method: str) -> None:
    if not isinstance(data, Table):
        raise TypeError(f"{method} takes what sb3_ndqn.read_table returns. Got {type(data).__name__}.")
