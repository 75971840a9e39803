"""A conversation with a whole model, which keeps its stream from turn to turn."""

from collections.abc import Iterator
from typing import Any

from ..errors import InputError
from ..feeds import Sampling
from ..model import Model


class Chat:
    def __init__(self, model: Model, system: str | None = None, **sampling: Any) -> None:
        """`sampling` holds `temperature`, `top_k`, `top_p` and `seed`, as for `Model.generate`."""
        model.text.need_template()
        Sampling.of(**sampling)
        self.model, self.stream, self._sampling = model, model.stream(), sampling
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def reply(self, message: str, most: int | None = None) -> Iterator[str]:
        """The reply's text, as it is written, of at most `most` tokens.

        The turn joins `messages` with whatever was written, even if it is cut short. If the context
        fills up, that is an error.
        """
        if not message.strip():
            raise InputError("the message is empty")
        turn = {"role": "user", "content": message}
        prompt = self.model.encode_chat([*self.messages, turn])
        count = most if most is not None and len(prompt) + most <= self.model.context else None
        tokens = self.model.generate(prompt, count, stream=self.stream, **self._sampling)
        answer = {"role": "assistant", "content": ""}
        self.messages += [turn, answer]
        for piece in self.model.text.pieces(tokens):
            answer["content"] += piece
            yield piece
