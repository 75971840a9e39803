"""Renders a chat template, which is a program from the model's author.

Jinja's sandbox keeps it from Python's objects, but not from looping or filling memory. So this file
also runs as a script, in a process with limits of its own, and that is where templates run. Such a
worker takes far longer to start than to render, so it stays for the next call.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

SECONDS = 5
MEMORY = 1 << 30
MOST_ADDED = 1 << 20
"""Characters that a template may write, beyond four times what it is given."""
LARGE_JOB = 1 << 23
"""After so many bytes a worker is ended, so that it does not sit on their memory."""
MOST_WORKERS = 4
"""Further calls wait their turn, which takes a fraction of a millisecond."""

Worker = subprocess.Popen[bytes]
_idle: dict[int, list[Worker]] = defaultdict(list)
"""By the process that started them, so that a forked one starts its own."""
_permits: dict[int, threading.Semaphore] = {}
"""Likewise by process. A call holds one for as long as it has a worker."""


def render(
    template: str,
    chats: Sequence[Sequence[Mapping[str, Any]]],
    variables: Mapping[str, Any],
    reply: bool = True,
) -> list[str]:
    """The text of each conversation, as transformers renders it. `reply` adds what opens one."""
    from ..errors import HdccError

    given = {"add_generation_prompt": reply, "tools": None, "documents": None, **variables}
    job = _line({"template": template, "chats": chats, "given": given, "seconds": SECONDS})
    with _permits.setdefault(os.getpid(), threading.Semaphore(MOST_WORKERS)):
        found = _ask_a_worker(job)
    if isinstance(found, str):
        raise HdccError(f"the model's chat template failed: {found}")
    return found


def _line(data: object) -> bytes:
    return json.dumps(data, ensure_ascii=False).encode(errors="surrogatepass") + b"\n"


def _ask_a_worker(job: bytes) -> list[str] | str:
    """The texts, or why there are none."""
    worker = _free_worker()
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(job)
        worker.stdin.flush()
        answer = worker.stdout.readline()
    except BaseException:
        _stop(worker)
        raise
    if not answer.endswith(b"\n"):
        _stop(worker)
        late = worker.returncode == LATE
        return f"it ran for over {SECONDS} s" if late else "its process died"
    if len(job) + len(answer) > LARGE_JOB:
        _stop(worker)
    else:
        _idle[os.getpid()].append(worker)
    found: list[str] | str = json.loads(answer)
    return found


def _free_worker() -> Worker:
    with suppress(IndexError):
        while (worker := _idle[os.getpid()].pop()).poll() is not None:
            _stop(worker)
        return worker
    command = [sys.executable, "-I", "-S", __file__, *map(str, sys.path)]
    # In a session of its own, it does not get the Ctrl-C that ends a reply.
    return Worker(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **APART)


def _stop(worker: Worker) -> None:
    with suppress(OSError), worker:
        worker.kill()


@atexit.register
def _stop_all() -> None:
    for worker in _idle.pop(os.getpid(), ()):
        _stop(worker)


@lru_cache(8)
def _compiled(template: str) -> Any:
    from datetime import datetime

    import jinja2
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """The tag that marks what a model is trained to write. Here it only gives its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    def now(form: str) -> str:
        return datetime.now().strftime(form)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = lambda x, **given: json.dumps(x, **{"ensure_ascii": False} | given)
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": now}
    return sandbox.from_string(template)


def _answer(job: dict[str, Any]) -> list[str] | str:
    """The texts, or why there are none."""
    try:
        template = _compiled(job["template"])
        texts = [template.render(job["given"], messages=messages) for messages in job["chats"]]
    except Exception as error:
        return str(error)[:500] or "it used too much memory"
    for text, messages in zip(texts, job["chats"], strict=True):
        given = [messages, job["given"]]
        if len(text) > MOST_ADDED and len(text) > MOST_ADDED + 4 * len(_line(given)):
            return f"it wrote {len(text):,} characters"
    return texts


if sys.platform == "win32":
    LATE, APART = 1, {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}

    def _limit_the_process() -> None:
        import ctypes
        import struct

        kernel, extended_limits, process_memory = ctypes.WinDLL("kernel32"), 9, 0x100
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        limits = struct.pack("16xI92xQ24x", process_memory, MEMORY)
        kernel.SetInformationJobObject(job, extended_limits, limits, len(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1))  # -1 is this process.

    @contextmanager
    def _at_most(seconds: float) -> Iterator[None]:
        """This watchdog needs no help from the interpreter, which may be deep in one call."""
        import faulthandler

        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)
            yield
            faulthandler.cancel_dump_traceback_later()

else:
    LATE: int = -signal.SIGPROF
    APART: dict[str, Any] = {"start_new_session": True}

    def _limit_the_process() -> None:
        import resource

        if sys.platform == "linux":  # macOS does not enforce it, and refuses to set it
            inherited = resource.getrlimit(resource.RLIMIT_AS)[0]
            most = MEMORY if inherited == resource.RLIM_INFINITY else min(MEMORY, inherited)
            resource.setrlimit(resource.RLIMIT_AS, (most, most))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)  # the timer's signal then ends the process
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    @contextmanager
    def _at_most(seconds: float) -> Iterator[None]:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        yield


if __name__ == "__main__":
    _limit_the_process()
    sys.path = sys.argv[1:]
    for job in map(json.loads, sys.stdin.buffer):
        with _at_most(job["seconds"]):
            answer = _answer(job)
        sys.stdout.buffer.write(_line(answer))
        sys.stdout.buffer.flush()
