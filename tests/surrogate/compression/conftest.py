"""Small jobs on the tiny models, and one finished run on each host."""

from functools import cache

import pytest
from hdcc.surrogate import Protocol
from hdcc.surrogate.compression import Job, Request, compress

PROTOCOL = Protocol(passages=6, tokens=16, continuations=1, speed=False, slices=False)


@pytest.fixture(scope="session")
def job(tiny_folder, tiny_text):
    """`job(host, fields of Job, **fields of Request)`"""

    def make(host="transformers", fields=None, **request):
        fields = {"text": tiny_text, "protocol": PROTOCOL, "dtype": "float32"} | (fields or {})
        request = Request(**{"effort": 0.01, "passages": 32} | request)
        return Job(
            **{"model": str(tiny_folder("llama", host))} | fields, request=request, host=host
        )

    return make


@pytest.fixture(scope="session")
def finished(job, tmp_path_factory):
    """`finished(host)`: the folder and the report of replacing two separate blocks."""

    @cache
    def make(host="transformers"):
        folder = tmp_path_factory.mktemp("finished") / "small"
        return folder, compress(job(host, blocks=[(4, 4), (1, 2)]), folder)

    return make
