"""What `gpt2kit.check` found, as data and as a table."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from gpt2kit.system.notebook import html_paragraph, html_table
from gpt2kit.system.terminal import escape

_COLUMNS = ("module", "difference", "result")
_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+")


class LayerResult(NamedTuple):
    """One of the model's modules."""

    name: str  # as in model.named_modules(); "" is the model's own forward
    difference: float  # of its output or its weights, as a share of their length
    problem: str | None  # in words; None if it is right


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, or leave it as a notebook cell's value, to see the table."""

    model: str  # the class's name
    reference: str  # what it was compared with
    layers: list[LayerResult]  # in the order of running
    notes: list[str]

    @property
    def ok(self) -> bool:
        """Whether every module is right."""
        return self.first_difference is None

    @property
    def first_difference(self) -> str | None:
        """The name of the first module that differs, or None."""
        return next((layer.name for layer in self.layers if layer.problem), None)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = [_COLUMNS, *self._rows()]
        width = max(len(name) for name, _, _ in rows)
        table = [f"{name:{width}}  {difference:>10}  {result}" for name, difference, result in rows]
        return "\n".join(map(escape, [self._summary(), *self.notes, "", *table]))

    def _repr_html_(self) -> str:
        text = "".join(map(html_paragraph, [self._summary(), *self.notes]))
        return text + html_table(_COLUMNS, self._rows())

    def _summary(self) -> str:
        if self.ok:
            return f"{self.model} matches {self.reference}."
        where = self.first_difference or "its own forward"
        return f"{self.model} differs from {self.reference}, first in {where}."

    def _rows(self) -> list[tuple[str, str, str]]:
        """Blocks that have the same result share a row, so the table is short for a model of any depth."""
        groups: dict[tuple[str, str | None], list[LayerResult]] = {}
        places: dict[str, int] = {}
        for layer in self.layers:
            pattern = _BLOCK_NUMBER.sub("*", layer.name, count=1)
            places.setdefault(pattern, len(places))
            groups.setdefault((pattern, layer.problem), []).append(layer)
        rows = []
        for pattern, problem in sorted(groups, key=lambda group: places[group[0]]):
            layers = groups[pattern, problem]
            name = layers[0].name if problem or len(layers) == 1 else pattern
            result = problem or "ok"
            if problem and len(layers) > 1:
                result += f" (in {len(layers)} blocks)"
            difference = layers[0].difference if problem else max(layer.difference for layer in layers)
            rows.append((name or self.model, f"{difference:.1e}" if difference else "0", result))
        return rows
