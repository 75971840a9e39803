"""What a request lets a reply hold. The grammar and the parser are both made from this."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .definitions import Tool
from .formats import CallFormat, ReasoningFormat


@dataclass(frozen=True)
class ReplyShape:
    calls: CallFormat
    tools: Mapping[str, Tool] = field(default_factory=dict)
    """Those that may be called, by name. With none, nothing is a call."""
    forced: bool = False
    parallel: bool = True
    reasoning: ReasoningFormat | None = None
    reasoning_is_open: bool = False
    """Whether the prompt has already begun the reasoning."""
    reasoning_budget: int | None = None
    """The tokens after which the reasoning must end."""
    answer: str | None = None
    """The grammar that the content must follow. The reply is then either content or calls."""

    @property
    def is_constrained(self) -> bool:
        """Whether the reply has a grammar, which sees to it that what opens as a call is one."""
        is_strict = any(tool.strict for tool in self.tools.values())
        limits_calls = self.forced or is_strict or (bool(self.tools) and not self.parallel)
        return limits_calls or self.answer is not None or self.reasoning_budget is not None
