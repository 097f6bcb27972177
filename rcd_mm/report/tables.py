"""The tables of a set of runs as Markdown, CSV and LaTeX."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from rcd_mm.evaluation.summary import significance
from rcd_mm.report.escaping import escape_latex, escape_markdown
from rcd_mm.report.overview import USUAL_LAYOUT, Layout, overview
from rcd_mm.report.overview_text import overview_latex, overview_markdown
from rcd_mm.report.ranking import Ranking, Row, rank_runs
from rcd_mm.report.sheets import (
    EXTRA_DATA_HEADING,
    HOW_TO_READ,
    SEPARATE_TEST_SETS,
    Cell,
    Sheet,
    describe_test_set,
    finding,
    notes,
    sheets,
)
from rcd_mm.store.ownership import claim
from rcd_mm.store.results import Run
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import write_text
from rcd_runtime.utils.tabular import markdown_table, write_csv

TABLE_FILES = ("table.md", "table.tex", "table.csv", "table_for_paper.md", "table_for_paper.tex")


def write_tables(runs: Sequence[Run], out_dir: str | Path, layout: Layout = USUAL_LAYOUT) -> str:
    """Write the `TABLE_FILES`, and return the Markdown. With several test sets, it ends with the paper's table."""
    if not runs:
        raise RCDError("There is no finished run to make a table of.")
    rankings = rank_runs(runs)
    text = _markdown(rankings)
    claim(Path(out_dir), TABLE_FILES)
    write_text(Path(out_dir, "table.md"), text)
    write_text(Path(out_dir, "table.tex"), _latex(rankings))
    lines = [_csv_line(row) for ranking in rankings for row in ranking.all_rows]
    header = list(dict.fromkeys(column for line in lines for column in line))
    write_csv(Path(out_dir, "table.csv"), header, ([line.get(column) for column in header] for line in lines))
    for_paper = overview(rankings, layout)
    write_text(Path(out_dir, "table_for_paper.tex"), overview_latex(for_paper))
    write_text(Path(out_dir, "table_for_paper.md"), summary := overview_markdown(for_paper))
    return f"{text}\n## All data sets\n\n{summary}" if len(rankings) > 1 else text


def _markdown(rankings: Sequence[Ranking]) -> str:
    blocks = [SEPARATE_TEST_SETS] if len(rankings) > 1 else []
    for ranking in rankings:
        main, *others = sheets(ranking)
        blocks += [f"## {escape_markdown(ranking.data)}", escape_markdown(describe_test_set(ranking))]
        blocks += [_markdown_table(main), *map(escape_markdown, [finding(ranking), *notes(ranking)])]
        for sheet in others:
            blocks += [f"### {sheet.title}", _markdown_table(sheet)]
    blocks += ["## How to read the tables", *HOW_TO_READ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_table(sheet: Sheet) -> str:
    rows = [list(map(_markdown_cell, row)) for row in sheet.rows]
    if sheet.extra_data_rows:
        blanks = [""] * (len(sheet.headings) - 1)
        rows.append([f"**{EXTRA_DATA_HEADING}**", *blanks])
        rows += [list(map(_markdown_cell, row)) for row in sheet.extra_data_rows]
    return markdown_table(list(map(escape_markdown, sheet.headings)), rows, aligned=True)


def _markdown_cell(cell: Cell) -> str:
    return escape_markdown(f"{cell.text} ({'; '.join(cell.details)})" if cell.details else cell.text)


def _latex(rankings: Sequence[Ranking]) -> str:
    blocks = [r"% Needs \usepackage{booktabs,graphicx}."]
    for ranking in rankings:
        main, *others = sheets(ranking)
        separate = SEPARATE_TEST_SETS if len(rankings) > 1 else ""
        remarks = [finding(ranking), *notes(ranking), *HOW_TO_READ, separate]
        blocks.append(_latex_table(main, f"{ranking.data}. {describe_test_set(ranking)}", " ".join(remarks)))
        blocks += [_latex_table(sheet, f"{ranking.data}. {sheet.title}.", "") for sheet in others]
    return "\n\n".join(blocks) + "\n"


def _latex_table(sheet: Sheet, caption: str, remarks: str) -> str:
    def line(cells: Sequence[Cell]) -> str:
        return " & ".join(map(_latex_cell, cells)) + r" \\"

    columns = len(sheet.headings)
    body = [line([Cell(heading) for heading in sheet.headings])]
    if sheet.rows:
        body += [r"\midrule", *map(line, sheet.rows)]
    if sheet.extra_data_rows:
        body += [r"\midrule", rf"\multicolumn{{{columns}}}{{l}}{{\emph{{{EXTRA_DATA_HEADING}}}}} \\"]
        body += map(line, sheet.extra_data_rows)
    return "\n".join(
        [
            r"\begin{table*}",
            rf"\caption{{{escape_latex(caption)}}}",
            r"\centering\footnotesize",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * columns}}}",
            r"\toprule",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            *([rf"\par\smallskip\parbox{{\linewidth}}{{\scriptsize {escape_latex(remarks)}}}"] if remarks else []),
            r"\end{table*}",
        ]
    )


def _latex_cell(cell: Cell) -> str:
    if not cell.details:
        return escape_latex(cell.text)
    details = "".join(rf"\\{{\scriptsize {escape_latex(detail)}}}" for detail in cell.details)
    return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{escape_latex(cell.text)}{details}\end{{tabular}}"


def _csv_line(row: Row) -> dict[str, object]:
    """Everything about a row, with its figures unrounded."""
    run = row.runs[0]
    line: dict[str, object] = {
        "data": run.data_title,
        "test_set": run.fingerprint,
        "method": row.method["name"],
        "name": row.name,
        **{key: row.record.get(key) for key in ("score", "backbone", "pretraining", "frozen", "image_size", "epochs")},
        "options": json.dumps(row.options, ensure_ascii=False) if row.options else None,
        "threshold_rule": run.threshold.rule if run.threshold else None,
        "threshold_level": run.threshold.level if run.threshold else None,
        "fidelity": row.method.get("fidelity"),
        "approximations": "; ".join(row.record.get("approximations", [])),
        "extra_data": bool(row.method.get("extra_data")),
        "seeds": len(row.runs),
        "gap_to_best": row.test.difference if row.test else None,
        "p_holm": row.test.p_value if row.test else None,
        "verdict": significance(row.test) if row.test else None,
    }
    for key, figure in row.figures.items():
        line |= {key: figure.mean, f"{key}:sd": figure.deviation}
        if key in row.intervals:
            line |= {f"{key}:low": row.intervals[key].low, f"{key}:high": row.intervals[key].high}
        if key in row.published:
            line[f"{key}:paper"] = row.published[key]
    line["split"] = row.record.get("dataset", {}).get("split")
    line["tuned"] = json.dumps(row.record["tuning"]["chosen"], ensure_ascii=False) if "tuning" in row.record else None
    return {column: None if isinstance(value, float) and math.isnan(value) else value for column, value in line.items()}
