"""Options that the commands which read a file share."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gpt2kit.system.terminal import escape

if TYPE_CHECKING:
    from gpt2kit.data.tables import Table

Encoding = Annotated[
    str | None, Option(help="The file's encoding, such as windows-1252 (Excel on Windows). Default: UTF-8.")
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether a table's first row names its columns, if that is unclear."),
]
TextColumn = Annotated[str | None, Option(help="The name or number of the table's column with the texts.")]


def print_notes(table: "Table") -> None:
    """Tell the user what was passed over or left out."""
    for note in table.notes:
        print(escape(note), file=sys.stderr)
