"""Showing text that came from a file or a model."""

import unicodedata


def printable(text: str) -> str:
    """Control characters would be commands to the terminal."""
    return "".join(
        "\N{REPLACEMENT CHARACTER}" if unicodedata.category(x) == "Cc" and x not in "\n\t" else x
        for x in text
    )
