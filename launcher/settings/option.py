"""Describes one setting's type, range and help, and checks a value against them."""

from dataclasses import field
from typing import Any, NamedTuple

from server.errors import UsageError

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class Option(NamedTuple):
    kind: type
    help: str = ""
    choices: tuple[str | int, ...] = ()
    low: float | None = None
    high: float | None = None
    secret: bool = False
    many: bool = False  # whether it also takes a tuple of values


class Blank(NamedTuple):
    """A key or variable that is there without a value, as when a template was not filled in."""

    where: str


def setting(default: object, kind: type, help: str, **more: Any) -> Any:
    """Make a dataclass field that carries its `Option`."""
    option = Option(kind, help, **more)
    return field(default=default, repr=not option.secret, metadata={"option": option})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_tuple(value: Any) -> tuple[str, ...]:
    """Return the values of a `many` setting, which may be unset or a single string."""
    return (value,) if isinstance(value, str) else tuple(value or ())


def expected(option: Option) -> str:
    """Describe the valid values, for an error message or the manual."""
    if option.choices:
        return "one of " + ", ".join(map(str, option.choices))
    words = {bool: "true or false", int: "a whole number", float: "a number", dict: "a JSON object"}
    text = words.get(option.kind, "text that is not empty")
    if option.high is not None:
        return f"{text} from {option.low} to {option.high}"
    return text if option.low is None else f"{text}, at least {option.low}"


def check_value(name: str, option: Option, value: Any) -> None:
    if option.many and type(value) is tuple and value:
        for item in value:
            check_value(name, option._replace(many=False), item)
        return
    kinds = (int, float) if option.kind is float else (option.kind,)
    if not (
        type(value) in kinds
        and str(value).strip()
        and (not option.choices or value in option.choices)
        and (option.low is None or value >= option.low)
        and (option.high is None or value <= option.high)
    ):
        raise UsageError(f"{name} must be {expected(option)}, not {value!r}.")


def from_text(text: str, option: Option, where: str) -> object:
    """Convert text to a valid value. `where` names the flag, variable or key in an error."""
    try:
        if option.kind is dict:
            import json

            value = json.loads(text)
        elif option.kind is bool:
            value = BOOLEANS[text.lower()]
        else:
            choices = {str(choice).lower(): choice for choice in option.choices}
            value = option.kind(choices.get(text.lower(), text))
    except (ValueError, KeyError):
        raise UsageError(f"{where} must be {expected(option)}, not {text!r}.") from None
    check_value(where, option, value)
    return value
