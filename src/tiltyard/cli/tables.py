"""Tables as plain text."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows]


def filled_columns(rows: Sequence[Sequence[str | None]]) -> list[Sequence[str]]:
    """Without the columns that have nothing under their heading. Other gaps get a dash."""
    columns = (column for column in zip(*rows, strict=True) if any(column[1:]))
    return list(zip(*([cell or "-" for cell in column] for column in columns), strict=True))


def with_interval(value: float, interval: tuple[float, float] | None, form: str = ".3f") -> str:
    ends = f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else ""
    return f"{value:{form}}{ends}"
