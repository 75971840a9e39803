import pytest
from hdcc.compiler import compile_model
from hdcc.runtime import load


@pytest.fixture(scope="session")
def talker_path(tmp_path_factory):
    """A random model with one token a byte, and a context of several pages."""
    from ...checkpoints import byte_tokenizer, saved, tiny_model

    folder = saved(tiny_model(context=640), tmp_path_factory.mktemp("talker"), byte_tokenizer())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hdcc.compiler.model.pipeline.PASSAGE_TOKENS", 32)
        compile_model(folder, max_kl=1).save(path := folder / "talker.hdc")
    return path


@pytest.fixture
def talker(talker_path):
    return load(talker_path, threads=1, draft=False)


@pytest.fixture
def read(talker, monkeypatch):
    """The lengths of the feeds of each call into the engine."""
    calls, advance = [], talker.engine.advance

    def counted(feeds):
        calls.append([len(feed.tokens) for feed in feeds])
        advance(feeds)

    monkeypatch.setattr(talker.engine, "advance", counted)
    return calls
