"""What `/metrics` reports, in Prometheus's text format."""

from collections import Counter
from dataclasses import dataclass, field

from ...runtime.generation import Generation

MEDIA_TYPE = "text/plain; version=0.0.4"


@dataclass
class Totals:
    """The worker's thread writes these, so reading them never waits for a pass."""

    running: int = 0
    waiting: int = 0
    cache_bytes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    finished: Counter[str] = field(default_factory=Counter)

    def count(self, generation: Generation) -> None:
        """Add a generation that has ended."""
        self.prompt_tokens += len(generation.request.prompt)
        self.cached_tokens += generation.cached_tokens
        self.finished[str(generation.finish_reason)] += 1


def render(totals: Totals) -> str:
    by_reason = {f'{{reason="{reason}"}}': n for reason, n in dict(totals.finished).items()}
    metrics = {
        "requests_running": ("Replies being written.", {"": totals.running}),
        "requests_waiting": ("Replies waiting for their turn.", {"": totals.waiting}),
        "cache_bytes": (
            "KV cache held, with a shared page counted once.",
            {"": totals.cache_bytes},
        ),
        "requests_total": ("Replies that have ended, by the reason.", by_reason),
        "prompt_tokens_total": ("Tokens in the prompts of those.", {"": totals.prompt_tokens}),
        "cached_tokens_total": ("Prompt tokens found in the cache.", {"": totals.cached_tokens}),
        "generated_tokens_total": ("Tokens written.", {"": totals.generated_tokens}),
    }
    lines = []
    for name, (meaning, values) in metrics.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP hdcc_{name} {meaning}", f"# TYPE hdcc_{name} {kind}"]
        lines += [f"hdcc_{name}{labels} {value}" for labels, value in values.items()]
    return "\n".join(lines) + "\n"
