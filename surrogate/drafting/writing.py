"""What a draft is fitted to: mostly chats, in which the model writes both sides."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count, cycle
from typing import NamedTuple

import numpy as np

from ...compiler.model.passages import prompts_as_tokens
from ...compiler.progress import track
from ...compiler.prompts import FITTING, REQUEST_STARTS
from ...compiler.writing import Rows, write_rows
from ...runtime import HdccError, Model
from ...runtime.feeds import Sampling
from ..text.corpus import Article, shuffled
from .transcript import RecordingSampler, Transcript

ROW_TOKENS = 160
"""Short rows cover more subjects, and keep the KV cache small."""
MOST_ROWS_AT_ONCE, MOST_CACHE_BYTES = 96, 2_400_000_000
REPLY_TEMPERATURE, REQUEST_TEMPERATURE = 0.7, 1.0
SHORTEST_STATEMENT, LONGEST_REQUEST = 16, 64
"""A request ends with a question, or with a sentence once it has so many tokens."""
BATCHES_OF_CHAT, BATCHES_OF_OWN_TEXT = 9, 3
"""How many come before each batch of another kind."""
REQUEST, REPLY = "(the request)", "(the reply)"


class Turns(NamedTuple):
    """What a chat template puts around the text of the turns."""

    opening: list[int]
    before_reply: list[int]
    before_request: list[int]

    @classmethod
    def of(cls, model: Model) -> "Turns | None":
        """None for a model that cannot chat."""
        turns = ("user", REQUEST), ("assistant", REPLY), ("user", REQUEST)
        messages = [{"role": role, "content": content} for role, content in turns]
        with suppress(HdccError, ValueError):
            opening, before_reply = model.text.render_chat(messages[:1]).split(REQUEST)
            _, later = model.text.render_chat(messages).split(REPLY)
            parts = opening, before_reply, later.partition(REQUEST)[0]
            found = cls(*(_tokens(model, part) for part in parts))
            if all(found[1:]) and len(found.opening) + row_tokens(model) < model.context:
                return found
        return None


def row_tokens(model: Model) -> int:
    return min(ROW_TOKENS, model.context // 2)


def write(model: Model, rows: int, articles: Sequence[Article] = (), seed: int = 0) -> Transcript:
    """With `articles`, most rows begin with a piece of one, or with a request from one."""
    length, writer = row_tokens(model), _Writer(model, articles, seed)
    transcript = Transcript.blank(rows, length, model)
    most = max(MOST_CACHE_BYTES // (model.bytes_per_token * (length + 32)), 1)
    batches = np.array_split(range(rows), -(-rows // min(most, MOST_ROWS_AT_ONCE)))
    for batch, fill in zip(track(batches, "Writing text"), writer.kinds(), strict=False):
        fill(transcript.rows(slice(batch[0], batch[-1] + 1)))
    return transcript


class _Writer:
    def __init__(self, model: Model, articles: Sequence[Article], seed: int) -> None:
        self._model, self._turns, self._seeds = model, Turns.of(model), count(seed << 32)
        self._stops = frozenset(model.text.stop_tokens)
        text = model.text if model.file.packed_tokenizer else None
        self._prompts = cycle(prompts_as_tokens(text, FITTING, model.vocabulary, seed))
        self._own = cycle(_pieces(model, shuffled(articles, seed))) if articles else None
        order = np.random.default_rng(seed).permutation(len(REQUEST_STARTS))
        self._starts = cycle(_tokens(model, REQUEST_STARTS[n]) for n in order)

    def kinds(self) -> Iterator[Callable[[Transcript], None]]:
        """What fills each batch, without end."""
        for usual in cycle([*[self._chats] * BATCHES_OF_CHAT * bool(self._turns), self._mixed]):
            yield from [self._own_text] * BATCHES_OF_OWN_TEXT * bool(self._own)
            yield usual

    def _mixed(self, transcript: Transcript) -> None:
        self._continued(transcript, self._prompts)

    def _own_text(self, transcript: Transcript) -> None:
        assert self._own
        self._continued(transcript, self._own)

    def _continued(self, transcript: Transcript, prompts: Iterator[list[int]]) -> None:
        firsts, length = [next(prompts) for _ in transcript.tokens], transcript.tokens.shape[1] + 1
        sampler = RecordingSampler(
            self._model, (), transcript, lambda _: self._sampling(REPLY_TEMPERATURE)
        )
        write_rows(firsts, length, sampler, self._stops, lambda _, s: [s, *next(prompts)], False)

    def _chats(self, transcript: Transcript) -> None:
        turns, rows = self._turns, len(transcript.tokens)
        assert turns
        asked: dict[int, list[int]] = {n: [] for n in range(rows)}
        """What has been written of the request, for each row in which the user has the turn."""

        def sampling(n: int) -> Sampling:
            return self._sampling(REQUEST_TEMPERATURE if n in asked else REPLY_TEMPERATURE)

        def sample(written: Rows, position: int, due: list[int]) -> list[int]:
            tokens = recording(written, position, due)
            for index, n in enumerate(due):
                if n in asked and self._is_whole(asked[n]):
                    tokens[index] = -1
                elif n in asked:
                    asked[n].append(tokens[index])
            return tokens

        def change_turn(n: int, _: int) -> list[int]:
            if asked.pop(n, None) is not None:
                return turns.before_reply
            asked[n] = []
            return turns.before_request + next(self._starts)

        recording = RecordingSampler(self._model, turns.opening, transcript, sampling)
        firsts = [turns.opening + next(self._starts) for _ in range(rows)]
        length = len(turns.opening) + transcript.tokens.shape[1] + 1
        write_rows(firsts, length, sample, {-1, *self._stops}, change_turn, False)

    def _is_whole(self, request: list[int]) -> bool:
        endings = (b"?", b".") if len(request) >= SHORTEST_STATEMENT else b"?"
        last = self._model.text.token_bytes[request[-1]] if request else b""
        return last.rstrip().endswith(endings) or len(request) >= LONGEST_REQUEST

    def _sampling(self, temperature: float) -> Sampling:
        return Sampling.of(temperature, top_k=200, seed=next(self._seeds))


def _pieces(model: Model, articles: Sequence[Article]) -> Iterator[list[int]]:
    """Prompts of up to half a row: the start of each article, then what follows in each."""
    most, texts = row_tokens(model) // 2, []
    for article in articles:
        requests = [m["content"] for m in article.messages if m["role"] == "user" and m["content"]]
        as_chat = bool(requests and model.text.template)
        tokens = _tokens(model, requests[0] if as_chat else article.text)
        if as_chat:
            yield model.encode_chat([{"role": "user", "content": model.decode(tokens[:most])}])
        else:
            yield model.encode("") + tokens[:most]
            texts.append(tokens)
    for at in range(most, max(map(len, texts), default=0), most):
        yield from (model.encode("") + own[at : at + most] for own in texts if len(own) > at)


def _tokens(model: Model, text: str) -> list[int]:
    """Never empty, though a small vocabulary may have no token for any part of a text."""
    tokens = model.text.encode(text, with_start=False)
    return [token for token in tokens if token < model.vocabulary] or [model.vocabulary - 1]
