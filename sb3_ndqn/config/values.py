"""Types for what users write, which pydantic checks, and its errors put into a sentence that names the fix."""

import difflib
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, GetCoreSchemaHandler, TypeAdapter, ValidationError, WrapValidator
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema

Handler = Callable[[object], object]


def check(kind: object, name: str, value: object) -> Any:
    """`value` as a `kind`, such as `Count`. Raises a ValueError that calls it `name`."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise ValueError(_sentence(name, error.errors()[0])) from None


def check_each(group: type, **values: object) -> list[Any]:
    """Arguments that have the names and types of a TypedDict's keys."""
    return [check(group.__annotations__[name], name, value) for name, value in values.items()]


def reject_unknown(names: Collection[object], known: Collection[str], where: str) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{name!r} is not a setting of {where}. {_hint(name, known)}")


def broken(rule: str) -> PydanticCustomError:
    """For a validator to raise. The rule follows "must be"."""
    return PydanticCustomError("rule", rule)


@dataclass(frozen=True)
class MustBe:
    """Gives whatever is wrong with a value as this rule."""

    rule: str

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        return _with_rule(handler(source), self.rule)


@dataclass(frozen=True)
class Range:
    """The bounds of an int or a float. It may be written as `1e5`, also as text, which is how YAML reads that."""

    low: float
    high: float = math.inf
    above_low: bool = False
    may_be_infinite: bool = False

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema: CoreSchema = core_schema.float_schema(
            ge=self.low, gt=self.low if self.above_low else None, le=self.high, allow_inf_nan=self.may_be_infinite
        )
        bounds = [f"{'above' if self.above_low else 'at least'} {self.low:,}"] * (self.low > -math.inf)
        bounds += [f"at most {self.high:,}"] * (self.high < math.inf)
        rule = "a whole number" if source is int else "a number"

        def validate(value: object, as_float: Callable[[object], float]) -> float:
            if isinstance(value, bool) or (source is int and not as_float(value).is_integer()):
                raise ValueError
            return int(value if isinstance(value, int) else as_float(value)) if source is int else as_float(value)

        schema = core_schema.no_info_wrap_validator_function(validate, schema)
        return _with_rule(schema, f"{rule}, {' and '.join(bounds)}" if bounds else rule)


@dataclass(frozen=True)
class Group:
    """A TypedDict of settings. An unknown key gets a suggestion. As a `switch`, true means the defaults."""

    switch: bool = False

    def __get_pydantic_core_schema__(self, source: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        keys = list(source.__annotations__)

        def validate(value: object, settings: Handler) -> object:
            if isinstance(value, Mapping):
                for key in value.keys() - keys:
                    raise PydanticCustomError("unknown", _hint(key, keys), {"key": key})
                return settings(dict(value))
            if self.switch and (value is None or _is_flag(value)):
                return settings({}) if value else False
            raise broken(f"{'true, false, or ' * self.switch}a dict of {', '.join(keys)}")

        return core_schema.no_info_wrap_validator_function(validate, handler(source))


class Kinds:
    """The name of a kind, or a dict with "kind" and the settings in that kind's TypedDict."""

    def __init__(self, **kinds: type) -> None:
        self._kinds = kinds

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        def validate(value: object) -> dict[str, object]:
            given = dict(value) if isinstance(value, Mapping) else {"kind": value}
            if not isinstance(kind := given.pop("kind", None), str) or kind not in self._kinds:
                raise PydanticCustomError("kind", _one_of(self._kinds), {"got": kind})
            return {kind: given}

        fields = {
            name: core_schema.typed_dict_field(handler.generate_schema(Annotated[group, Group()]), required=False)
            for name, group in self._kinds.items()
        }
        by_kind = core_schema.no_info_before_validator_function(validate, core_schema.typed_dict_schema(fields))
        return core_schema.no_info_after_validator_function(_flattened, by_kind)


def choice(literal: object) -> MustBe:
    return MustBe(_one_of(get_args(literal)))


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


def _with_rule(schema: CoreSchema, rule: str) -> CoreSchema:
    return core_schema.custom_error_schema(schema, "rule", custom_error_message=rule)


def _flattened(by_kind: dict[str, dict[str, object]]) -> dict[str, object]:
    ((kind, settings),) = by_kind.items()
    return {"kind": kind, **settings}


def _one_of(choices: Collection[str]) -> str:
    return f"one of {', '.join(map(repr, choices))}"


def _hint(name: object, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(name), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(sorted(known)) or 'none'}."


def _sentence(name: str, error: ErrorDetails) -> str:
    path, context = error["loc"], error.get("ctx", {})
    if error["type"] == "value_error":
        return str(context["error"])
    if error["type"] == "kind":
        return f"The kind of {name} must be {error['msg']}. Got {context['got']!r}."
    if error["type"] == "unknown":
        return f"{context['key']!r} is not a setting of {f'the {path[0]} {name}' if path else name}. {error['msg']}"
    if path:
        name = f"The {path[-1]} of {f'the {path[0]} {name}' if len(path) > 1 else name}"
    return f"{name} must be {error['msg']}. Got {error['input']!r}."
