"""Errors that a user can cause. Each message is one line: the cause, then the remedy."""

from importlib.util import find_spec
from numbers import Integral, Real


class Error(Exception):
    """The base of every error that gpt2kit raises on purpose."""


class ArgumentError(Error, ValueError):
    """An argument or option has a value that cannot be used."""


class CheckpointError(Error):
    """A model cannot be found, fetched, read or run."""


class DataError(Error):
    """A user's text file or table cannot be used."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""


def require_extra(module: str, purpose: str) -> None:
    """Name the extra to install if `module` is missing, without importing it."""
    if find_spec(module) is None:
        extra = "torch" if module == "matplotlib" else module
        raise MissingExtraError(
            f"{purpose} needs {module}: install gpt2kit's '{extra}' extra, or run: pip install {module}"
        )


def check_integer(name: str, value: object, low: int, high: int | None = None) -> None:
    """Refuse anything but a whole number from `low` to `high`."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= low and (high is None or number <= high):
            return
    span = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise ArgumentError(f"{name} must be a whole number {span}, not {value!r}")


def check_number(name: str, value: object, low: float, high: float) -> None:
    """Refuse anything but a number from `low` to `high`; NaN is never in range."""
    if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= high:
        raise ArgumentError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
