"""Reading each column of a sheet as its role demands."""

from typing import Any

from sb3_ndqn.aliases import Settings
from sb3_ndqn.logged.tables import cells
from sb3_ndqn.logged.tables.coding import Coding
from sb3_ndqn.logged.tables.episodes import Fields, in_order
from sb3_ndqn.logged.tables.sheet import Sheet, opened
from sb3_ndqn.logged.tables.table import Table

MAX_ACTIONS = 100


def parse(source: object, columns: Settings, decimal: str | None, date_format: str | None, encoding: str) -> Table:
    """`columns` has the arguments of `read_table` that name columns."""
    roles = ("episode", "order", "action", "reward", "propensity")
    named = [columns[role] for role in roles if columns[role] is not None]
    filled = list(dict.fromkeys([*named, *columns["observations"]]))
    flags = [columns["ended"]] if isinstance(columns["ended"], str) else []
    with opened(source, filled + flags, encoding) as sheet:
        sheet.landmarks = [columns["episode"], columns["order"]] if columns["episode"] is not None else []
        for name in filled:
            cells.require_filled(sheet, name)
        coding, fields = _read_columns(sheet, columns, decimal, date_format)
        ordered = in_order(sheet, fields, columns["order"], columns["ended"])
    return Table(coding, columns | {"categories": list(coding.categories)}, *ordered)


def _read_columns(
    sheet: Sheet, columns: Settings, decimal: str | None, date_format: str | None
) -> tuple[Coding, Fields]:
    action, reward, episode, order = (columns[role] for role in ("action", "reward", "episode", "order"))
    propensity, ended = columns["propensity"], columns["ended"]
    are_categories = {*columns["categories"], *sheet.known_categories}
    numbers = [name for name in columns["observations"] if name not in are_categories]
    numbers = [name for name in numbers if cells.holds_numbers(sheet, name)]
    decimal = decimal or cells.decimal_mark(sheet, [*numbers, reward, *filter(None, [propensity])])

    features = [cells.number(sheet, name, decimal, ", or list the column in categories") for name in numbers]
    categories = dict[str, Any]()
    for name in (name for name in columns["observations"] if name not in numbers):
        feature, categories[name] = cells.code(sheet, name, cells.MAX_CATEGORIES)
        features.append(feature)
    action_code, action_names = cells.code(sheet, action, MAX_ACTIONS, cells.number_if_all_are(sheet, action, decimal))
    if len(action_names) < 2:
        raise ValueError(f"Every row has the action {action_names[0]!r}, so the table cannot show what others earn.")
    earned = cells.number(sheet, reward, decimal)
    chance = "'NaN'::FLOAT" if propensity is None else _chance(sheet, propensity, decimal)
    if episode is None:
        content = [*features[: len(numbers)], earned, *(cells.label(sheet, name) for name in (*categories, action))]
        identity, time = _own_identity(content, chance), "0"
    else:
        identity, time = cells.identity(sheet, episode, decimal), cells.time(sheet, order, decimal, date_format)
    has_ended = cells.flag(sheet, ended) if isinstance(ended, str) else "false"
    fields = Fields(features, action_code, earned, chance, identity, time, has_ended)
    return Coding(numbers, categories, action_names), fields


def _own_identity(content: list[str], chance: str) -> str:
    """Know a row that stands alone by its content, so that it has the same id in a later, longer export."""
    text = f"concat_ws('|', {', '.join(content)})"
    return f"concat({text}, '|', row_number() OVER (PARTITION BY {text} ORDER BY {chance}))"


def _chance(sheet: Sheet, name: str, decimal: str) -> str:
    value = cells.number(sheet, name, decimal)
    cause = "A propensity is the chance that the logged action had: above 0, and at most 1."
    sheet.refuse_where(f"{value} NOT BETWEEN 1e-30 AND 1.000001", name, cause)
    return value
