"""What `describe` returns, and how it is shown as text and as HTML."""

import dataclasses
import html
import re
from collections.abc import Iterable


@dataclasses.dataclass(frozen=True)
class Row:
    """What an optimizer does to one leaf, or to several that differ only by a number in the path.

    Attributes:
        path: The leaf's path, with `*` in place of a number that varies.
        paths: The path of each of the leaves.
        shape: The shape of one leaf.
        dtype: The name of its dtype.
        rules: The rules that its gradient passes through, in order. "optax" stands for a whole
            optax transformation.
        decay: The rate of its weight decay outside optax, or "schedule".
        matrix: The numbers of matrices, rows and columns, if a rule treats it as matrices.
        reason: Why it is a matrix or is not, if the optimizer tells the two apart.
        frozen: True, False, or the number of steps for which it is frozen at first.
        slots: The name and the storage format of each array of its state.
        state_bytes: The size of the state of all these leaves.
        device_bytes: The part of that which is on each device.
    """

    path: str
    paths: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    rules: tuple[str, ...]
    decay: float | str
    matrix: tuple[int, ...] | None
    reason: str
    frozen: bool | int
    slots: tuple[tuple[str, str], ...]
    state_bytes: int
    device_bytes: int

    def cells(self) -> dict[str, str]:
        """The row as text, by column. A cell with nothing to say is empty."""
        matrix = "no" if self.matrix is None else "{} of {} x {}".format(*self.matrix)
        formats = dict.fromkeys(form for _, form in self.slots)
        names = {form: ", ".join(n for n, own in self.slots if own == form) for form in formats}
        return {
            "path": self.path or "(the only leaf)",
            "count": str(len(self.paths)) * (len(self.paths) > 1),
            "shape": str(self.shape),
            "dtype": self.dtype,
            "state": _size(self.state_bytes),
            "frozen": "yes" if self.frozen is True else f"until {self.frozen}" * bool(self.frozen),
            "decay": self.decay
            if isinstance(self.decay, str)
            else f"{self.decay:g}" * bool(self.decay),
            "matrix": f"{matrix}: {self.reason}" if self.reason else matrix * bool(self.matrix),
            "slots": "; ".join(f"{each} ({form})" for form, each in names.items()),
            "rules": ", ".join(self.rules),
        }


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """An optimizer's plan for a tree of parameters. It prints as a table.

    Attributes:
        rows: What happens to each leaf.
        parameters: The number of floating-point parameters, frozen ones included.
        param_bytes: The size of all leaves, with integer ones such as quantized weights.
        state_bytes: The size of the whole state, with its counters.
        device_param_bytes: The size of the parameters on each device.
        device_state_bytes: The size of the state on each device.
        host_state_bytes: The size of the state that `offload` keeps on the host.
    """

    rows: list[Row]
    parameters: int
    param_bytes: int
    state_bytes: int
    device_param_bytes: int
    device_state_bytes: int
    host_state_bytes: int

    def __repr__(self) -> str:
        table = self._table() if self.rows else []
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)
        return "\n".join([*lines, *self._totals()])

    def _repr_html_(self) -> str:
        def line(cells: list[str], tag: str) -> str:
            start = f'<{tag} style="text-align: left">'
            return f"<tr>{''.join(f'{start}{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        header, *rows = self._table()
        body = "".join(line(row, "td") for row in rows)
        table = f"<table><thead>{line(header, 'th')}</thead><tbody>{body}</tbody></table>"
        # The classes stop a notebook from typesetting a path with dollar signs as a formula.
        totals = "<br>".join(self._totals())
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<p>{totals}</p></div>'

    def _table(self) -> list[list[str]]:
        """The header and the rows, without the columns that are empty throughout."""
        rows = [row.cells() for row in self.rows]
        header = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
        return [header, *([row[name] for name in header] for row in rows)]

    def _totals(self) -> list[str]:
        each = self.state_bytes / max(self.parameters, 1)
        lines = [
            f"Parameters: {_size(self.param_bytes)}. State: {_size(self.state_bytes)}, or "
            f"{each:.2f} bytes for each parameter."
        ]
        on_device = self.device_param_bytes, self.device_state_bytes
        if on_device != (self.param_bytes, self.state_bytes):
            lines.append(
                "On each device: {} of parameters and {} of state.".format(*map(_size, on_device))
            )
        if self.host_state_bytes:
            lines.append(f"On the host: {_size(self.host_state_bytes)} of state.")
        return lines


def repeats(paths: Iterable[str]) -> list[tuple[str, list[str]]]:
    """The groups of paths that differ only in their numbers, each named with `*` for those."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(re.sub(r"\d+", "0", path), []).append(path)

    def name(group: list[str]) -> str:
        pieces = zip(*(re.split(r"(\d+)", path) for path in group), strict=True)
        return "".join(each[0] if len(set(each)) == 1 else "*" for each in pieces)

    return [(name(group), group) for group in groups.values()]


def _size(count: float) -> str:
    for unit in "B", "kB", "MB", "GB":
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
