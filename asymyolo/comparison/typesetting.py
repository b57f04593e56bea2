"""A table of text as Markdown and as LaTeX. Whatever a cell holds stays text."""

import re
from collections.abc import Sequence

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "\n": " "},
}


def as_markdown(table: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"([\\`*_\[\]<>|&$~!#])", r"\\\1", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    return line(table[0]) + "|---" + "|--:" * (len(table[0]) - 1) + "|\n" + "".join(map(line, table[1:]))


def as_latex(table: Sequence[Sequence[str]]) -> str:
    """A tabular for the booktabs package."""
    header, *rows = (" & ".join(cell.translate(str.maketrans(_LATEX)) for cell in cells) + r" \\" for cells in table)
    opening = rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])
