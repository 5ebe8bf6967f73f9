"""Tables as aligned text."""

from collections.abc import Container, Sequence


def format_table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """The columns numbered in `right` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )
