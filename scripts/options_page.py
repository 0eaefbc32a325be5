"""Writes the tables of docs/options.md from the Config. Run it after you add or change an option."""

import re
from pathlib import Path

from sb3_ndqn.config.options import Config

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
_TABLE = re.compile(r"^<!-- (\w+Options) -->\n(?:\|.*\n)*", re.M)  # the comment names a group of the Config
_GROUPS = {group.__name__: group for group in Config.__bases__}
_CHANGES = {"any time": "Yes", "at load": "At load", "never": "No"}


def with_tables(page: str) -> str:
    return _TABLE.sub(lambda found: _table(found[1]), page)


def _table(group: str) -> str:
    rows = [f"<!-- {group} -->", "| Option | Default | Can change | Meaning |", "|---|---|---|---|"]
    for name, field in _GROUPS[group].model_fields.items():
        about = field.json_schema_extra
        title = f"[`{name}`]({about['page']})" if about["page"] else f"`{name}`"
        default = repr(field.default).replace("'", '"')
        rows.append(f"| {title} | `{default}` | {_CHANGES[about['changes']]} | {field.description} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")
