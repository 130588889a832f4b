"""HTML for notebooks. Whatever it is given stays text."""

from collections.abc import Iterable, Sequence
from html import escape


def html_paragraph(text: str) -> str:
    """A paragraph. The class keeps Jupyter from reading text between dollar signs as a formula."""
    return f'<p class="tex2jax_ignore mathjax_ignore">{escape(text)}</p>'


def html_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table with a heading for each column, aligned to the left."""

    def row(tag: str, cells: Sequence[str]) -> str:
        style = "text-align:left;padding-right:1em"
        elements = "".join(f'<{tag} style="{style}">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{elements}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    return f'<table class="tex2jax_ignore mathjax_ignore">{row("th", columns)}{body}</table>'
