"""The tables of the servers."""

from .markdown import Results, Rows, Table, rate


def throughput(results: Results) -> Rows:
    yield "model", "server", "whole", "streamed", "with a schema", "replies changed"
    for part, figures in sorted(results.of("serving", "*/throughput").items()):
        for row, (name, own) in enumerate(figures["servers"].items()):
            rates = (rate(own.get(way)) for way in ("whole", "streamed", "schema"))
            changed = f"{own['changed']} of {figures['clients']}" if "changed" in own else ""
            yield "" if row else part.partition("/")[0], name, *rates, changed


def first_token(results: Results) -> Rows:
    yield "model", "server", "cold, ms", "cached, ms", "ratio"
    for part, figures in sorted(results.of("serving", "*/system-prompt").items()):
        for row, (name, own) in enumerate(figures["servers"].items()):
            cold, cached = own["cold_seconds"], own["cached_seconds"]
            cells = f"{1e3 * cold:,.0f}", f"{1e3 * cached:,.0f}", f"{cold / cached:.0f}"
            yield "" if row else part.partition("/")[0], name, *cells


def shared_cache(results: Results) -> Rows:
    yield "model", "streams at once", "KV cache, MB", "one copy of the prompt, MB"
    for part, figures in sorted(results.of("serving", "*/system-prompt").items()):
        own = figures["servers"]["hdcc"]
        sizes = (f"{own[key] / 1e6:,.0f}" for key in ("cache_bytes", "prompt_bytes"))
        yield part.partition("/")[0], own["streams"], *sizes


TABLES: dict[str, Table] = {
    "throughput": throughput,
    "time-to-first-token": first_token,
    "shared-cache": shared_cache,
}
