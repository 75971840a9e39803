"""The processes that render chat templates are kept between calls."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hdcc.runtime import HdccError
from hdcc.runtime.text import template

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def echo(text):
    return template.render("{{ messages[0].content }}", [[{"content": text}]], {})[0]


def test_one_worker_serves_call_after_call_and_is_replaced_when_it_dies(monkeypatch):
    monkeypatch.setattr(template, "SECONDS", 0.5)
    assert echo("a\n\udc80") == "a\n\udc80"
    worker = template._idle[os.getpid()][-1]
    with pytest.raises(HdccError, match="refused"):
        template.render("{{ raise_exception('refused') }}", [[]], {})
    assert echo("b") == "b" and template._idle[os.getpid()][-1] is worker
    worker.kill()
    worker.wait()
    assert echo("c") == "c"
    with pytest.raises(HdccError, match="ran for over"):
        template.render(ENDLESS, [[]], {})
    assert echo("d") == "d"


def test_threads_get_their_own_answers():
    texts = [str(n) * 50_000 for n in range(40)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(echo, texts)) == texts


def test_many_threads_at_once_start_only_a_few_workers(monkeypatch):
    started, together = [], threading.Barrier(16)

    class Counted(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self)

    def call(text):
        together.wait()
        return echo(text)

    template._stop_all()
    monkeypatch.setattr(template, "Worker", Counted)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(call, "abcdefghijklmnop")) == list("abcdefghijklmnop")
    assert 1 <= len(started) == len(template._idle[os.getpid()]) <= 4
