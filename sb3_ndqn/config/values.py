"""Types for what users write. Pydantic checks them, and `check` puts its error into a sentence that names the fix."""

import difflib
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, partial, reduce
from operator import or_
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    TypeAdapter,
    ValidationError,
    WrapValidator,
)
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError

Handler = Callable[[object], object]


def check(kind: object, name: str, value: object) -> Any:
    """Return `value` as a `kind`, such as `Count`, or raise a ValueError that calls it `name`."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise ValueError(_sentence(name, error.errors()[0])) from None


def check_each(group: type, **values: object) -> list[Any]:
    """Check arguments that have the names and types of a TypedDict's keys."""
    return [check(group.__annotations__[name], name, value) for name, value in values.items()]


def reject_unknown(names: Collection[object], known: Collection[str], where: str) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{name!r} is not a setting of {where}. {_hint(name, known)}")


def broken(rule: str) -> PydanticCustomError:
    """Make the error for a validator to raise. The rule follows the words "must be"."""
    return PydanticCustomError("rule", rule)


class MustBe(WrapValidator):
    """Reports whatever is wrong with a value as this one rule."""

    def __init__(self, rule: str) -> None:
        super().__init__(partial(_reporting, rule))


@dataclass(frozen=True)
class Range:
    """The bounds of an int or a float. The number may be written as `1e5`, also as text."""

    low: float
    high: float = math.inf
    above_low: bool = False
    may_be_infinite: bool = False

    def __get_pydantic_core_schema__(self, source: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        low = Field(gt=self.low) if self.above_low else Field(ge=self.low)
        number = Annotated[float, low, Field(le=self.high, allow_inf_nan=self.may_be_infinite)]
        convert = WrapValidator(_as_int if source is int else _as_float)
        return handler.generate_schema(Annotated[number, convert, MustBe(self._rule(source))])

    def _rule(self, source: type) -> str:
        noun = "a whole number" if source is int else "a number"
        bounds = []
        if self.low > -math.inf:
            bounds.append(f"{'above' if self.above_low else 'at least'} {self.low:,}")
        if self.high < math.inf:
            bounds.append(f"at most {self.high:,}")
        return f"{noun}, {' and '.join(bounds)}" if bounds else noun


@dataclass(frozen=True)
class Group:
    """Marks a TypedDict of settings. An unknown key gets a suggestion. As a `switch`, true means the defaults."""

    switch: bool = False

    def __get_pydantic_core_schema__(self, source: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        keys = [key for key in source.__annotations__ if key != "kind"]

        def validate(value: object, settings: Handler) -> object:
            if isinstance(value, Mapping):
                for key in value.keys() - source.__annotations__.keys():
                    raise PydanticCustomError("unknown", _hint(key, keys), {"key": key})
                return settings(dict(value))
            if self.switch and (value is None or _is_flag(value)):
                return settings({}) if value else False
            raise broken(f"{'true, false, or ' * self.switch}a dict of {', '.join(keys)}")

        return handler.generate_schema(Annotated[source, WrapValidator(validate)])


class Kinds:
    """A union of TypedDicts that their key "kind" tells apart. The name of a kind stands for its defaults."""

    def __init__(self, *kinds: type) -> None:
        self.names = [name for kind in kinds for name in get_args(get_type_hints(kind)["kind"])]
        self._union: Any = reduce(or_, (Annotated[kind, Group()] for kind in kinds))  # type: ignore[arg-type]

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        return handler.generate_schema(Annotated[self._union, Field(discriminator="kind"), BeforeValidator(with_kind)])


def with_kind(option: object) -> dict[str, object]:
    """Turn an option that is a name, a class or a dict into a dict that has the key "kind"."""
    return {"kind": None, **option} if isinstance(option, Mapping) else {"kind": option}


def choice(literal: object) -> MustBe:
    return MustBe(f"one of {', '.join(map(repr, get_args(literal)))}")


def _reporting(rule: str, value: object, handler: Handler) -> object:
    try:
        return handler(value)
    except ValidationError:
        raise broken(rule) from None


def _as_float(value: object, handler: Callable[[object], float]) -> float:
    if isinstance(value, bool):
        raise ValueError
    return handler(value)


def _as_int(value: object, handler: Callable[[object], float]) -> int:
    if not (number := _as_float(value, handler)).is_integer():
        raise ValueError
    return value if type(value) is int else int(number)  # a float would round a large one


def _is_flag(value: object) -> bool:
    return getattr(value, "ndim", 0) == 0 and not isinstance(value, float) and value in (0, 1)


def _as_flag(value: object, _: Handler) -> bool:
    if not _is_flag(value):
        raise broken("true or false, without quotes")
    return bool(value)


Flag = Annotated[bool, WrapValidator(_as_flag)]
Count = Annotated[int, Range(1)]
Whole = Annotated[int, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Positive = Annotated[float, Range(0, above_low=True)]
NotNegative = Annotated[float, Range(0)]
Finite = Annotated[float, Range(-math.inf)]
# SB3 takes fractions of a step, and infinity for a run that a callback ends.
StepBudget = Annotated[
    float, Range(0, may_be_infinite=True), AfterValidator(lambda steps: math.ceil(steps) if steps < math.inf else steps)
]
# For an option that None or false switches off.
OR_OFF = WrapValidator(lambda value, handler: None if value is None or value is False else handler(value))


@cache
def _adapter(kind: Any) -> TypeAdapter:
    return TypeAdapter(kind)


def _hint(name: object, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(name), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(sorted(known)) or 'none'}."


def _sentence(name: str, error: ErrorDetails) -> str:
    path, context = error["loc"], error.get("ctx", {})
    if error["type"] == "value_error":
        return str(context["error"])
    if error["type"] == "union_tag_invalid":
        return f"The kind of {name} must be one of {context['expected_tags']}. Got {error['input']['kind']!r}."
    if error["type"] == "unknown":
        return f"{context['key']!r} is not a setting of {f'the {path[0]} {name}' if path else name}. {error['msg']}"
    if path:
        name = f"The {path[-1]} of {f'the {path[0]} {name}' if len(path) > 1 else name}"
    return f"{name} must be {error['msg']}. Got {error['input']!r}."
