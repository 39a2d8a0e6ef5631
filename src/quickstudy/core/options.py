"""Options as dataclass fields: one declaration gives the default, flag, help and check."""

import dataclasses
import math
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast

from quickstudy.core.errors import InputError
from quickstudy.core.types import Spec

T = TypeVar("T")

_LARGEST_WHOLE_NUMBER = 2**63 - 1


def option(
    default: T,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    metavar: str | None = None,
) -> T:
    """A dataclass field with help text and bounds. The bounds of a tuple hold for each item."""
    bounds = {"at_least": at_least, "above": above, "at_most": at_most}
    return dataclasses.field(default=default, metadata={"help": help, "metavar": metavar, **bounds})


def keyed_option(metavar: str, help: str, read: Callable[[str], Any], flag: str = "") -> Any:
    """A dict, whose flag is repeated as KEY=VALUE. `read` parses a value."""
    metadata = {"help": f"{help}; repeatable", "metavar": metavar, "read": read, "flag": flag}
    return dataclasses.field(default_factory=dict, metadata=metadata)


def flagged_fields(options: Any) -> dict[str, dataclasses.Field[Any]]:
    """The fields that users set, by their flags' names."""
    fields = (x for x in dataclasses.fields(options) if "derived" not in x.metadata)
    return {field.metadata.get("flag") or field.name: field for field in fields}


def derived(default: T) -> T:
    """A field that is recorded with the options, but is computed and has no flag."""
    return dataclasses.field(default=default, metadata={"derived": True})


def with_default(options: Any, name: str, default: T) -> T:
    """An inherited option with another default."""
    return dataclasses.field(default=default, metadata=options.__dataclass_fields__[name].metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def option_types(options: Any) -> dict[str, Any]:
    """The annotation of each field of a dataclass, with `| None` taken off."""
    hints = typing.get_type_hints(options if isinstance(options, type) else type(options))
    kinds = {}
    for field in dataclasses.fields(options):
        kind = hints[field.name]
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = next(each for each in typing.get_args(kind) if each is not type(None))
        kinds[field.name] = kind
    return kinds


def check_options(options: Any) -> None:
    """Refuse wrong types and values, and store plain ones: lists as tuples, 1e6 as an int."""
    kinds = option_types(options)
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if isinstance(value, Unchosen) or (value is None and field.default is None):
            continue
        checked = checked_value(field.name, value, kinds[field.name], **field.metadata)
        object.__setattr__(options, field.name, checked)


def checked_value(name: str, value: Any, kind: Any, **bounds: Any) -> Any:
    """`value` as a `kind`, within the bounds. `name` is an option, or the subject of the error."""

    def refusal(wanted: str) -> InputError:
        subject = flag(name) if name.isidentifier() else name
        return InputError(f"{subject} must be {wanted}, not {value!r}.")

    if typing.get_origin(kind) is tuple:
        if not isinstance(value, list | tuple):
            raise refusal("a list")
        item_kind = typing.get_args(kind)[0]
        return tuple(checked_value(name, item, item_kind, **bounds) for item in value)
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise refusal("one of " + ", ".join(map(str, typing.get_args(kind))))
        return value
    if kind in (bool, str) and not isinstance(value, kind):
        raise refusal("true or false" if kind is bool else "text")
    if kind not in (int, float):
        return value

    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise refusal("a number")
    if isinstance(value, int) and abs(value) > _LARGEST_WHOLE_NUMBER:
        raise refusal(f"at most {_LARGEST_WHOLE_NUMBER}")
    if not math.isfinite(value):
        raise refusal("a finite number")
    if kind is int and value != math.floor(value):
        raise refusal("a whole number")
    if bounds.get("at_least") is not None and value < bounds["at_least"]:
        raise refusal(f"at least {bounds['at_least']}")
    if bounds.get("above") is not None and value <= bounds["above"]:
        raise refusal(f"above {bounds['above']}")
    if bounds.get("at_most") is not None and value > bounds["at_most"]:
        raise refusal(f"at most {bounds['at_most']}")
    return kind(value)


def take_options(options: type[T], settings: Mapping[str, Any]) -> T:
    """The dataclass, from those settings that are its fields."""
    names = field_names(options)
    return options(**{name: value for name, value in settings.items() if name in names})


def field_names(options: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(options)]


class Unchosen:
    """Marks a default that depends on the environment, and is resolved when a run starts.

    Until then the option holds a placeholder: a number, text or tuple that derives from this class.
    """

    rule: Callable[[Any, Spec], Any]  # from the algorithm and the spec to the value
    help: str


class _Float(float, Unchosen): ...


class _Int(int, Unchosen): ...


class _Text(str, Unchosen): ...


class _Tuple(tuple[Any, ...], Unchosen): ...


def unchosen(value: T, rule: Callable[[Any, Spec], T], help: str) -> T:
    kinds: dict[type, Any] = {float: _Float, int: _Int, str: _Text, tuple: _Tuple}
    marked = kinds[type(value)](value)
    marked.rule, marked.help = rule, help
    return cast(T, marked)


def default_for(default: Any, algorithm: Any, spec: Spec) -> Any:
    return default.rule(algorithm, spec) if isinstance(default, Unchosen) else default


def worked_out(algorithm: T, spec: Spec, recorded: Mapping[str, Any] | None = None) -> T:
    """Resolve each `Unchosen` option, to the value that a run `recorded` or else by its rule."""
    values = {
        name: (recorded or {}).get(name, default_for(value, algorithm, spec))
        for name in (field.name for field in dataclasses.fields(algorithm))  # type: ignore[arg-type]
        if isinstance(value := getattr(algorithm, name), Unchosen)
    }
    return dataclasses.replace(algorithm, **values) if values else algorithm  # type: ignore[type-var]
