"""Renders a chat template, which is a stranger's program.

Jinja's sandbox keeps it from Python's objects, but not from looping or filling memory. So this file
also runs as a script, in a process with limits of its own, and that is where templates run.
"""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

SECONDS = 5
MEMORY = 1 << 30
MOST_ADDED = 1 << 20
"""Characters that a template may write, beyond four times what it is given."""


def render(
    template: str, chats: Sequence[Sequence[Mapping[str, Any]]], special: Mapping[str, str]
) -> list[str]:
    """The text of each conversation, up to the start of a reply, as transformers renders it."""
    from ..errors import HdccError

    job: dict[str, Any] = {
        "path": sys.path,
        "template": template,
        "chats": chats,
        "special": special,
    }
    job["seconds"] = SECONDS
    command = [sys.executable, "-I", "-S", __file__]
    done = subprocess.run(command, input=json.dumps(job).encode(), capture_output=True, check=False)
    if done.returncode:
        why = done.stderr.decode(errors="replace").strip()[:500] or f"it ran for over {SECONDS} s"
        raise HdccError(f"the model's chat template failed: {why}")
    return list(json.loads(done.stdout))


def _render_here(job: dict[str, Any]) -> list[str]:
    from datetime import datetime

    import jinja2
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """Marks what a model is trained to write. Here it only gives its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = lambda x, **given: json.dumps(x, **{"ensure_ascii": False} | given)
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
    template = sandbox.from_string(job["template"])
    given = {**job["special"], "add_generation_prompt": True, "tools": None, "documents": None}
    texts = [template.render(given, messages=messages) for messages in job["chats"]]
    for text, messages in zip(texts, job["chats"], strict=True):
        if len(text) > MOST_ADDED + 4 * len(json.dumps(messages)):
            refuse(f"it wrote {len(text):,} characters")
    return texts


if __name__ == "__main__":
    import resource

    given_job = json.load(sys.stdin)
    resource.setrlimit(resource.RLIMIT_CPU, (given_job["seconds"],) * 2)
    if sys.platform == "linux":  # macOS does not enforce it, and refuses to set it
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    sys.path = given_job["path"]
    try:
        json.dump(_render_here(given_job), sys.stdout)
    except Exception as error:
        sys.exit(str(error) or "it used too much memory")
