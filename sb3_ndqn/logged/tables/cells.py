"""From a sheet's text to numbers, times and flags. Each function checks a column, and returns the SQL that reads it."""

from sb3_ndqn.logged.tables.coding import Name, plain_name
from sb3_ndqn.logged.tables.sheet import Sheet
from sb3_ndqn.spaces.checks import LARGEST

MAX_CATEGORIES = 1000
_LIKE_A_NUMBER = (
    r"([A-Z]{3} |[^\pL\d]*)\d[^\pL]*([eE][-+]?\d+)?( \pL{1,3})?"  # also with a sign of its unit, or as a date
)
_FOR_NOTHING = "('na', 'n/a', '#n/a', 'null', 'none', '-', '?')"
_MONTH = r"(0?[1-9]|1[0-2])\.(19|20)\d\d"  # as in 12.2025, which also reads as a number
_EITHER_WAY = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # such as 1,234
_WITH_COMMA = r"[-+]?(\d*|[1-9]\d{0,2}([. \x{a0}\x{202f}]\d{3})+)(,\d*)?([eE][-+]?\d+)?"
_WITH_POINT = r"[-+]?(\d*|[1-9]\d{0,2}([, \x{a0}\x{202f}]\d{3})+)(\.\d*)?([eE][-+]?\d+)?"
_DAYS = [
    f"{first}{mark}{second}{mark}{year}"
    for first, second in (("%d", "%m"), ("%m", "%d"))
    for mark in "/.-"
    for year in ("%y", "%Y")
]
_DAYS += ["%d %b %Y", "%d %B %Y", "%d-%b-%y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%y-%m-%d"]
_DAYS += ["%Y-%m", "%m.%Y", "%m/%Y", "%b %Y", "%B %Y"]
_DATE_FORMATS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")]
_TRUE, _FALSE = "('1', '1.0', 'true', 't', 'yes', 'y')", "('0', '0.0', 'false', 'f', 'no', 'n')"


def require_filled(sheet: Sheet, name: str) -> None:
    cause = (
        "Fill it in, or leave out its whole episode. For a feature that is often unknown, add a column that says so."
    )
    sheet.refuse_where(f"{sheet.cells[name]} IS NULL", name, cause)


def holds_numbers(sheet: Sheet, name: str) -> bool:
    """Go by most cells, so that a stray word among numbers is a fault, and does not turn them all into categories."""
    cell = sheet.cells[name]
    is_like = f"CASE WHEN try_cast({cell} AS DOUBLE) IS NULL THEN regexp_full_match({cell}, ?) ELSE true END"
    query = f"SELECT avg(({is_like})::INT) >= 0.5 FROM cells WHERE lower({cell}) NOT IN {_FOR_NOTHING}"
    return bool(sheet.one(query, _LIKE_A_NUMBER)[0])


def decimal_mark(sheet: Sheet, names: list[str]) -> str:
    """Return the mark that these columns use. Raise if their numbers could be read either way."""
    cells = [sheet.cells[name] for name in names]

    def shows(mark: str, pattern: str) -> bool:
        test = "CASE WHEN contains({0}, $1) THEN regexp_full_match({0}, $2) AND NOT regexp_full_match({0}, $3) END"
        query = f"SELECT 1 FROM cells WHERE {' OR '.join(map(test.format, cells))} LIMIT 1"
        return bool(sheet.all(query, mark, pattern, _EITHER_WAY))

    if shows(".", _WITH_POINT):
        return "."
    if shows(",", _WITH_COMMA):
        return ","
    for name, cell in zip(names, cells, strict=True):
        cause = "That mark may come before decimals, or between thousands. Say which is for decimals, with decimal."
        is_open = f"regexp_full_match({cell}, ?) AND (contains({cell}, ',') OR {sheet.was_text})"
        sheet.refuse_where(is_open, name, cause, _EITHER_WAY)
    return "."


def number(sheet: Sheet, name: str, decimal: str, advice: str = "") -> str:
    value = _as_number(sheet.cells[name], decimal)
    cause = f"That is not a plain number within ±{LARGEST:g}, with {decimal!r} before its decimals. Correct it{advice}."
    sheet.refuse_where(f"NOT coalesce(abs({value}) <= {LARGEST}, false)", name, cause)
    return value


def number_if_all_are(sheet: Sheet, name: str, decimal: str) -> str | None:
    value = _as_number(sheet.cells[name], decimal)
    return value if sheet.one(f"SELECT bool_and(coalesce(isfinite({value}), false)) FROM cells")[0] else None


def _as_number(cell: str, decimal: str) -> str:
    pattern = _WITH_POINT if decimal == "." else _WITH_COMMA
    digits = f"replace(regexp_replace({cell}, '[^-+0-9eE{decimal}]', '', 'g'), ',', '.')"
    spelt = f"CASE WHEN regexp_full_match({cell}, '{pattern}') THEN try_cast({digits} AS DOUBLE) END"
    return f"coalesce(try_cast({cell} AS DOUBLE), {spelt})" if decimal == "." else spelt


def flag(sheet: Sheet, name: str) -> str:
    text = f"lower({sheet.cells[name]})"
    sheet.refuse_where(f"{text} NOT IN {_TRUE} AND {text} NOT IN {_FALSE}", name, "Use true and false, or 1 and 0.")
    return f"coalesce({text} IN {_TRUE}, false)"


def label(sheet: Sheet, name: str) -> str:
    """A whole number is the same label with decimals, which it gets from a column of floats."""
    cell = sheet.cells[name]
    whole = rf"regexp_replace({cell}, '^(-?\d+)\.0$', '\1')"
    return f"CASE WHEN suffix({cell}, '.0') THEN {whole} ELSE nfc_normalize({cell}) END"


def identity(sheet: Sheet, name: str, decimal: str) -> str:
    """An id is the same with marks between its thousands, which it gets from a spreadsheet."""
    cell, mark = sheet.cells[name], "," if decimal == "." else "."
    is_grouped = rf"regexp_full_match({cell}, '[1-9]\d{{0,2}}([{mark} \x{{a0}}\x{{202f}}]\d{{3}})+')"
    return rf"CASE WHEN {is_grouped} THEN regexp_replace({cell}, '\D', '', 'g') ELSE {label(sheet, name)} END"


def code(sheet: Sheet, name: str, most: int, value: str | None = None) -> tuple[str, list[Name]]:
    """Also return the column's values in order. They are its labels, or the numbers that the SQL `value` reads."""
    value, lookup = value or label(sheet, name), f"codes_of_{sheet.cells[name]}"
    sheet.all(f"CREATE TABLE {lookup} AS SELECT DISTINCT {value} AS value FROM cells LIMIT {most + 1}")
    names = [each for (each,) in sheet.all(f"FROM {lookup} ORDER BY value")]
    if len(names) > most:
        raise ValueError(f"The column {name!r} has over {most:,} different values. Group them into fewer.")
    spellings = dict[str, Name]()
    for each in names:
        if (other := spellings.setdefault(plain_name(each).rstrip(".\0"), each)) != each:
            sheet.refuse_where(f"{value} = ?", name, f"Other rows have {other!r}. Spell it one way.", each)
    sheet.all(
        f"CREATE OR REPLACE TABLE {lookup} AS SELECT value, rank() OVER (ORDER BY value) - 1 AS code FROM {lookup}"
    )
    whole = [int(each) if isinstance(each, float) and each.is_integer() else each for each in names]
    return f"(SELECT code FROM {lookup} WHERE value = {value})", whole


def time(sheet: Sheet, name: str, decimal: str, date_format: str | None) -> str:
    """Read numbers or dates as numbers in the same order."""
    cell = sheet.cells[name]
    (first,) = sheet.one(f"SELECT {cell} FROM cells LIMIT 1")
    is_by_month = not sheet.all(f"SELECT 1 FROM cells WHERE NOT regexp_full_match({cell}, ?) LIMIT 1", _MONTH)
    if date_format is None and not is_by_month:
        as_iso = rf"CASE WHEN regexp_matches({cell}, '^\d{{4}}\D') THEN epoch(try_cast({cell} AS TIMESTAMPTZ)) END"
        for value in (_as_number(cell, decimal), as_iso):
            if sheet.one(f"SELECT {value} IS NOT NULL FROM cells LIMIT 1")[0]:
                cause = f"It is not written as the first row's {first!r:.40} is. Correct it."
                sheet.refuse_where(f"NOT coalesce(isfinite({value}), false)", name, cause)
                return value
    formats = [date_format] if date_format else _DATE_FORMATS
    return _dates(sheet, name, [each for each in formats if sheet.one("SELECT try_strptime(?, ?)", first, each)[0]])


def _dates(sheet: Sheet, name: str, formats: list[str]) -> str:
    """Read the column by the one of these formats that fits all of it."""
    cell, advice = sheet.cells[name], 'Give the date_format, as in "%d/%m/%Y", or write dates as in 2026-03-31.'
    if not formats:
        sheet.refuse_where("true", name, f"That is no number, and no date in a known form. {advice}")
    failures = {
        each: sheet.one(f"SELECT count(*) - count(try_strptime({cell}, ?)) FROM cells", each)[0] for each in formats
    }
    best, *others = sorted(formats, key=failures.__getitem__)
    sheet.refuse_where(f"try_strptime({cell}, ?) IS NULL", name, f"The other dates are written as {best}.", best)
    for other in others:
        if not failures[other] and other.lower() != best.lower():
            cause = f"It may be written as {best} or as {other}. {advice}"
            sheet.refuse_where(f"strptime({cell}, ?) != strptime({cell}, ?)", name, cause, best, other)
    sheet.all("SET VARIABLE date_format = ?", best)
    return f"epoch(strptime({cell}, getvariable('date_format')))"
