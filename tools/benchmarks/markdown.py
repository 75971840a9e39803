"""Tables of published figures in Markdown, each above a line with its version and hardware."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from .run import Figures

Rows = Iterator[Sequence[object]]
Table = Callable[["Results"], Rows]
"""It gives the headings, and then each row."""


class Results:
    """The published figures. It notes the version and the hardware of each part that is read."""

    def __init__(self, records: dict[str, dict[str, Figures]]) -> None:
        self._records = records
        self.conditions: set[tuple[str, str]] = set()

    def of(self, benchmark: str, pattern: str = "*") -> dict[str, Figures]:
        """The figures of each part whose name fits the pattern."""
        found = {}
        for name, record in self._records.get(benchmark, {}).items():
            if fnmatchcase(name, pattern):
                self.conditions.add((record["hardware"], record["version"]))
                found[name] = record["figures"]
        return found

    def part(self, benchmark: str, name: str) -> Figures:
        """One part's figures, or none if it has not been measured."""
        return self.of(benchmark, name).get(name, {})


def table_of(table: Table, results: Results) -> str:
    headings, *rows = table(results)
    if not rows:
        return "Not yet measured."
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    lines.insert(1, "|---" * len(headings) + "|")
    versions: dict[str, list[str]] = {}
    for hardware, version in sorted(results.conditions):
        versions.setdefault(hardware, []).append(version)
    where = (f"hdcc {' and '.join(own)} on {hardware}" for hardware, own in versions.items())
    return "\n".join([*lines, "", f"<sub>{'; '.join(where)}.</sub>"])


def rate(tokens_a_second: float | None) -> str:
    if tokens_a_second is None:
        return ""
    return f"{tokens_a_second:,.{1 if tokens_a_second < 100 else 0}f}"


def with_interval(figures: Figures, key: str = "ratio", style: str = ".2f") -> str:
    low, high = figures["interval"]
    return f"{figures[key]:{style}} ({low:{style}}-{high:{style}})"
