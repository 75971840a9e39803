import pytest


@pytest.fixture(autouse=True)
def short_passages(monkeypatch):
    """A tiny model's compile is mostly Python's time for each token that it writes."""
    monkeypatch.setattr("hdcc.compiler.model.pipeline.PASSAGE_TOKENS", 32)
