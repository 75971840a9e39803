"""The reports of the four commands as one kind of thing: the parts that a page can show."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle

from ...runtime.errors import HdccError
from ..phrases import Report, span, speedup

ACCENT = "#2456d6"
CONTROL_COLOURS = {"mean": "#d08a1d", "skip": "#8a93a3", "native": "#1b2230"}
OTHER_COLOURS = ("#12958a", "#9550c9", "#d1497b", "#5c8a1e", "#3fa7dc", "#8c5a3c")
SPLIT_NAMES = {
    "validation": "validation",
    "validation_first_token": "its first tokens",
    "train": "training",
}
UNSLICED: Report = {
    "verdict": {"worse_than_skipping": [], "above_gate": []},
    "slices": {},
    "replies": None,
}
"""What a report saved by version 0.1 lacks."""


@dataclass(frozen=True)
class ReportView:
    command: str
    model: Report
    windows: list[list[int]]
    """The windows that were replaced, the one that was diagnosed, or the best of a scan."""
    evaluation: Report = field(default_factory=dict)
    scan: Report = field(default_factory=dict)
    diagnosis: Report = field(default_factory=dict)
    compression: Report = field(default_factory=dict)
    whole: bool = False
    """Whether the evaluation is of a whole compiled model."""
    skipped: list[list[int]] = field(default_factory=list)
    """The windows that such a model leaves out."""

    @classmethod
    def of(cls, report: Report) -> "ReportView":
        match report:
            case {"command": "compress", "evaluation": evaluation}:
                return replace(cls.of(evaluation), command="compress", compression=report)
            case {"command": "scan", "model": model, "windows": [best, *_]}:
                return cls("scan", model, [best["blocks"]], scan=report)
            case {"command": "diagnose", "model": model, "blocks": blocks}:
                return cls("diagnose", model, [blocks], diagnosis=report)
            case {"gate": _, "model": model, "results": {"joint": {"artifact": artifact}}}:
                skipped = artifact.get("skipped", [])
                return cls("eval", model, artifact["meshes"], report, whole=True, skipped=skipped)
            case {"gate": _, "model": model, "results": {"joint": {"meshes": meshes}}}:
                windows = [mesh["blocks"] for mesh in meshes]
                return cls("eval", model, windows, UNSLICED | report)
        raise HdccError("a page is made from the JSON report of compress, eval, scan or diagnose")

    @property
    def replaced(self) -> int:
        return sum(last - first + 1 for first, last in self.windows)

    @property
    def chooser(self) -> Report:
        """The part, if any, whose `text` has training and validation articles."""
        return self.scan or self.diagnosis or self.compression.get("selection", {})

    @property
    def finished(self) -> dict[int, float]:
        """The validation KL of each set that a compression built, by its number of blocks."""
        built = {one["replaced"]: one["kl"] for one in self.compression.get("attempts", ())}
        kept = self.compression["validation"][self.compression["kept"]]
        return built | {self.replaced: kept["kl"]}

    @property
    def splits(self) -> dict[str, Report]:
        """A diagnosis splits one mesh's error on several texts; a compression, each mesh's."""
        if self.diagnosis:
            return {SPLIT_NAMES[key]: one for key, one in self.diagnosis["error_split"].items()}
        diagnoses = self.compression.get("diagnoses", ())
        return {blocks(one["blocks"]): one["error_split"]["validation"] for one in diagnoses}

    @cached_property
    def rows(self) -> dict[str, Report]:
        """The evaluation's rows, each with one short name and one colour for the whole page."""
        results = self.evaluation.get("results", {})
        coloured = colours([key for key in results if not key.startswith("alone-")], "joint")
        names = {"joint": "compiled" if self.whole else "patched"}
        if "plan" in self.compression:
            names["against"] = "plain 8-bit"
        return {
            key: row | {"name": names.get(key) or short_name(key), "colour": coloured.get(key)}
            for key, row in results.items()
        }

    @property
    def clear_speedup(self) -> Report | None:
        """The speed-up in decoding, if its interval leaves out 1. No other may lead a page."""
        gain = speedup(self.rows["joint"]["speed"] or {}, "decode")
        return gain if gain and not gain["interval"][0] <= 1 <= gain["interval"][1] else None

    @property
    def compared(self) -> dict[str, Report]:
        """The rows that plots show. A mesh alone replaces fewer blocks, so it is no rival."""
        return {key: row for key, row in self.rows.items() if row["colour"]}

    @property
    def pairs(self) -> list[Report]:
        """The row under test minus each other row."""
        pairs, rivals = self.evaluation["differences"], self.compared
        return [pair for pair in pairs if pair["row"] == "joint" and pair["other"] in rivals]


def blocks(window: list[int]) -> str:
    return f"block{'s' * (window[0] != window[1])} {span(window)}"


def short_name(key: str) -> str:
    """`alone-14-15` reads `alone 14-15`. File names are too long for a plot."""
    return key.replace("-", " ", 1)


def colours(keys: list[str], foremost: str) -> dict[str, str]:
    fixed, others = CONTROL_COLOURS | {foremost: ACCENT}, cycle(OTHER_COLOURS)
    return {key: fixed.get(key) or next(others) for key in keys}
