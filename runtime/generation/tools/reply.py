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
    answer: str | None = None
    """The grammar that the content must follow. The reply is then either content or calls."""

    @property
    def constrains_calls(self) -> bool:
        """Whether a grammar sees to it that whatever opens as a call is one."""
        strict = any(tool.strict for tool in self.tools.values())
        needed = self.forced or strict or not self.parallel or self.answer is not None
        return bool(self.tools) and needed
