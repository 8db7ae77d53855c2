"""Laying out text that may be a user's."""

import re


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = ([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)] for name, *cells in rows)
    return "\n".join("   ".join(row) for row in padded)


def in_markdown(text: str) -> str:
    """Within a line of Markdown, this shows as ``text``."""
    return re.sub(r"([\\`*_<>|&$~!]|\](?=[(\[]))", r"\\\1", " ".join(text.split()))
