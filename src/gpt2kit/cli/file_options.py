"""Options that the commands which read a file share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Option

from gpt2kit.errors import check_integer
from gpt2kit.system.terminal import escape, print_to_stderr

if TYPE_CHECKING:
    from gpt2kit.data.tables import Table

_Item = TypeVar("_Item")

Encoding = Annotated[
    str | None, Option(help="The file's encoding, such as windows-1252 (Excel on Windows). Default: UTF-8.")
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether a table's first row names its columns, if that is unclear."),
]
TextColumn = Annotated[str | None, Option(help="The name or number of the table's column with the texts.")]
Limit = Annotated[int | None, Option(help="Use only the first N items.")]
Models = Annotated[
    list[str] | None,
    Option("--model", "-m", help="A size, Hub id, folder or file. May be repeated. Default: 124M."),
]


def first(items: list[_Item], limit: int | None) -> list[_Item]:
    """The items that `--limit` leaves."""
    if limit is not None:
        check_integer("--limit", limit, 1)
    return items[:limit]


def print_notes(table: "Table") -> None:
    """Tell the user what was passed over or left out."""
    for note in table.notes:
        print_to_stderr(escape(note))


def point_out_no_break_spaces(texts: Iterable[str]) -> None:
    """They look like spaces, but are other tokens and far more surprising."""
    if count := sum(text.count("\xa0") for text in texts):
        print_to_stderr(f"No-break spaces ({count:,}) are read as they are, not as plain spaces")
