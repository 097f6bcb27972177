"""The table for a paper in Markdown and in LaTeX, with one line a cell."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby

from rcd_mm.report.escaping import escape_latex, escape_markdown
from rcd_mm.report.overview import Figure, Line, Overview, metric_title
from rcd_runtime.utils.tabular import markdown_table

_NO_FIGURE = "-"


def overview_markdown(table: Overview) -> str:
    headings = ["Method", *(escape_markdown(f"{data} {metric_title(key)}") for data, key in table.columns)]
    rows = []
    for heading, lines in table.sections.items():
        rows += [[f"*{heading}*", *[""] * len(table.columns)]] if heading else []
        rows += [list(_cells(table, line, escape_markdown, "**{}**", " [{}]")) for line in lines]
    return "\n\n".join([markdown_table(headings, rows, aligned=True), *map(escape_markdown, _notes(table))]) + "\n"


def overview_latex(table: Overview) -> str:
    spans = [(data, len(list(columns))) for data, columns in groupby(table.columns, key=lambda column: column[0])]
    rules, first = [], 2
    for _, width in spans:
        rules.append(rf"\cmidrule(lr){{{first}-{first + width - 1}}}")
        first += width
    body = [
        _row(["", *(rf"\multicolumn{{{width}}}{{c}}{{{escape_latex(data)}}}" for data, width in spans)]),
        "".join(rules),
        _row(["Method", *(escape_latex(metric_title(key)) for _, key in table.columns)]),
    ]
    for heading, lines in table.sections.items():
        body.append(r"\midrule")
        body += [_row([rf"\multicolumn{{{len(table.columns) + 1}}}{{l}}{{\emph{{{heading}}}}}"])] if heading else []
        body += [_row(list(_cells(table, line, escape_latex, r"\textbf{{{}}}", r"$^{{{}}}$"))) for line in lines]
    caption, *remarks = _notes(table)
    return "\n".join(
        [
            r"% Written by rcd bench. Needs \usepackage{booktabs,graphicx}.",
            r"\begin{table*}",
            rf"\caption{{{escape_latex(caption)}}}",
            r"\centering\small",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'c' * len(table.columns)}}}",
            r"\toprule",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\par\smallskip\parbox{{\linewidth}}{{\scriptsize {escape_latex(' '.join(remarks))}}}",
            "\\end{table*}\n",
        ]
    )


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _cells(table: Overview, line: Line, escape: Callable[[str], str], bold: str, mark: str) -> Iterator[str]:
    numbers = ",".join(str(number) for remark, number in _footnotes(table).items() if remark in line.remarks)
    yield escape(line.label) + (mark.format(numbers) if numbers else "")
    for figure in map(line.figures.get, table.columns):
        yield _NO_FIGURE if figure is None else (bold if figure.is_best else "{}").format(escape(_percent(figure)))


def _percent(figure: Figure) -> str:
    return f"{100 * figure.mean:.1f}" + ("" if math.isnan(figure.deviation) else f" ± {100 * figure.deviation:.1f}")


def _footnotes(table: Overview) -> dict[str, int]:
    remarks = dict.fromkeys(remark for lines in table.sections.values() for line in lines for remark in line.remarks)
    return {remark: number for number, remark in enumerate(remarks, 1)}


def _notes(table: Overview) -> list[str]:
    return [*table.notes, *(f"[{number}] {remark.rstrip('.')}." for remark, number in _footnotes(table).items())]
