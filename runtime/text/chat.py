"""A conversation with a whole model, which keeps its stream from turn to turn."""

from collections.abc import Iterator
from typing import Any

from ..errors import InputError
from ..model import Model


class Chat:
    def __init__(self, model: Model, system: str | None = None) -> None:
        self.model, self.stream = model, model.stream()
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def reply(self, message: str, count: int | None = None, **sampling: Any) -> Iterator[str]:
        """The reply's text, as it is written. `sampling` holds the options of `Model.generate`.

        The turn joins `messages` with whatever was written, even if it is cut short.
        """
        if not message.strip():
            raise InputError("the message is empty")
        turn = {"role": "user", "content": message}
        prompt = self.model.encode_chat([*self.messages, turn])
        tokens = self.model.generate(prompt, count, stream=self.stream, **sampling)
        answer = {"role": "assistant", "content": ""}
        self.messages += [turn, answer]
        for piece in self.model.text.pieces(tokens):
            answer["content"] += piece
            yield piece
