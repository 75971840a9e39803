"""The published figures, which are JSON in docs/results, and the pages that show them.

A page is Markdown that is edited as any other, but for its tables of figures. Each of those lies
between `<!-- figures: NAME -->` and `<!-- end of figures -->`, and is written by `TABLES[NAME]`.
"""

import hashlib
import json
import re
from pathlib import Path

from ...runtime import HdccError
from . import (
    draft_forms,
    last_word,
    mesh_tables,
    model_tables,
    opening,
    routing,
    serving_tables,
    speculation,
)
from .markdown import Results, table_of
from .plots import PLOTS
from .run import CHECKOUT, Figures

RESULTS = CHECKOUT / "docs" / "results"
WITH_TABLES = (
    model_tables,
    mesh_tables,
    serving_tables,
    speculation,
    draft_forms,
    last_word,
    opening,
    routing,
)
TABLES = {name: table for module in WITH_TABLES for name, table in module.TABLES.items()}
MARKED = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- end of figures -->)", re.DOTALL)
SIGNIFICANT_DIGITS = 5


def publish(name: str, record: Figures) -> None:
    """Puts a part's figures in its benchmark's file, in the place of any that it had."""
    benchmark, _, part = name.partition("/")
    records = published().get(benchmark, {})
    records[part] = json.loads(json.dumps(record), parse_float=_rounded)
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in records.items()]
    (RESULTS / f"{benchmark}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _rounded(number: str) -> float:
    return float(f"{float(number):.{SIGNIFICANT_DIGITS}g}")


def published() -> dict[str, dict[str, Figures]]:
    """For each benchmark, the record of each part."""
    if not RESULTS.is_dir():
        raise HdccError("the pages are written in a checkout: install it with pip install -e")
    return {path.stem: json.loads(path.read_bytes()) for path in RESULTS.glob("*.json")}


def rendered() -> dict[Path, str]:
    """What each page should be."""
    records = published()

    def filled(marked: re.Match[str]) -> str:
        return f"{marked[1]}{table_of(TABLES[marked[2]], Results(records))}\n{marked[3]}"

    pages = CHECKOUT / "README.md", *RESULTS.glob("*.md")
    return {page: MARKED.sub(filled, page.read_text(encoding="utf-8")) for page in pages}


def digest(benchmark: str) -> str:
    """A plot records this of the figures that it shows, since its pixels vary with matplotlib."""
    return hashlib.sha256(json.dumps(published()[benchmark]).encode()).hexdigest()


def write() -> None:
    for page, text in rendered().items():
        page.write_text(text, encoding="utf-8")
    for benchmark, plot in PLOTS.items():
        figure = plot(Results(published()))
        figure.savefig(RESULTS / f"{benchmark}.png", metadata={"Source": digest(benchmark)})
