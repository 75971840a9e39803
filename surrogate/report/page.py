"""Filling the templates. Every value is escaped: none is ever marked safe."""

import re
from os.path import commonprefix
from pathlib import Path
from typing import Any

import jinja2

from ...runtime.files import Kind, PathLike, replacing
from .. import phrases
from ..phrases import Report
from . import plots
from .canvas import picture
from .view import ReportView, blocks, short_name

CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"}
"""A browser would drop these characters, or show nothing for them."""
TITLE = re.compile(rb"<title>[^<]*: hdcc (compress|eval|scan|diagnose)</title>")


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(TITLE.search(file.read(8192)))


PAGE = Kind("a report page of hdcc", _is_page)


def render(report: Report) -> str:
    """The page for what `--json` prints, or for a compressed model's `report.json`."""
    view = ReportView.of(report)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        figure=phrases.figure,
        interval=phrases.interval,
        size=plots.size,
        span=phrases.span,
        blocks=blocks,
        short_name=short_name,
    )
    templates.globals.update(phrases=phrases, plots=plots, drawn=_drawn, common=commonprefix)
    page = templates.get_template("page.html").render(
        view=view, evaluation=view.evaluation, rows=view.rows, model=view.model
    )
    return page.translate(CONTROL_PICTURES)


def write_report(report: Report, path: PathLike) -> None:
    """Write the page. It may take the place of an earlier one, but of no other file."""
    page = render(report).encode(errors="backslashreplace")  # a file's name need not be Unicode
    with replacing(path, PAGE) as file:
        file.write(page)


def _drawn(plot: Any, arguments: list[Any], width: int, height: int) -> str:
    return picture(lambda axes: plot(axes, *arguments), width, height)
