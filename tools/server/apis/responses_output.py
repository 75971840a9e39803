"""The answers of OpenAI's Responses API: a response, its items, and their events."""

import time
from collections.abc import Iterator, Sequence
from itertools import count

from ....runtime.generation import Step
from ..errors import ApiError, Json
from ..reply import Choice, Part, Reply, Update, new_id
from ..wire import named_event
from .base import Writer
from .openai import token_scores

ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}
CONSTANT_FIELDS = {
    "store": False,
    "background": False,
    "truncation": "disabled",
    "service_tier": "default",
    "max_tool_calls": None,
    "safety_identifier": None,
    "prompt_cache_key": None,
}


class ResponseWriter(Writer):
    def __init__(self, reply: Reply, repeated: Json, as_summary: bool) -> None:
        """With `as_summary`, the reasoning is given whole as its own summary."""
        super().__init__(reply)
        self._choice, self._as_summary = reply.choices[0], as_summary
        self._numbers = count()
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": reply.created}
        self._head |= {"model": reply.name, **repeated, **CONSTANT_FIELDS}

    def whole(self) -> Json:
        usage, cut = self.reply.usage, self._choice.finish == "length"
        response = self._response("incomplete" if cut else "completed")
        return response | {
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._finished_item(part) for part in self._choice.parts],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.written,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.written,
            },
            **self.reply.receipt_field(self._choice),
        }

    def start(self) -> Iterator[str]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def update(self, choice: Choice, update: Update) -> Iterator[str]:
        for action, part, text, scored in update.changes:
            if action == "open":
                yield from self._opened(part)
            elif action == "grow":
                yield self._text_event(part, "delta", scored, delta=text)
            else:
                yield from self._closed(part)

    def end(self) -> Iterator[str]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> Iterator[str]:
        details = error.for_openai()["error"]
        number = next(self._numbers)
        flat = {key: details[key] for key in ("code", "message", "param")}
        yield named_event("error", sequence_number=number, error=details, **flat)
        failure = {"error": {"code": "server_error", "message": error.message}}
        yield self._event("failed", response=self._response("failed") | failure)

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(["completed_at", "incomplete_details", "error", "usage"])
        return {**self._head, "status": status, "output": [], **unknown}

    def _event(self, name: str, /, **fields: object) -> str:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _opened(self, part: Part) -> Iterator[str]:
        item = self._item(part, "in_progress", [])
        yield self._event("output_item.added", output_index=part.index, item=item)
        if part.kind != "call":
            yield self._part_event(part, "added", self._content(part, "", []))

    def _closed(self, part: Part) -> Iterator[str]:
        if part.kind == "call":
            yield self._text_event(part, "done", (), name=part.name, arguments=part.text)
        else:
            yield self._text_event(part, "done", part.scored, text=part.text)
            yield self._part_event(part, "done", self._content(part, part.text, part.scored))
        item = self._finished_item(part)
        yield self._event("output_item.done", output_index=part.index, item=item)

    def _is_summary(self, part: Part) -> bool:
        return part.kind == "reasoning" and self._as_summary

    def _place(self, part: Part) -> Json:
        place = {"item_id": ID_PREFIXES[part.kind] + part.key, "output_index": part.index}
        if part.kind != "call":
            place["summary_index" if self._is_summary(part) else "content_index"] = 0
        return place

    def _part_event(self, part: Part, action: str, content: Json) -> str:
        name = "reasoning_summary_part" if self._is_summary(part) else "content_part"
        return self._event(f"{name}.{action}", **self._place(part), part=content)

    def _text_event(self, part: Part, action: str, scored: Sequence[Step], **fields: object) -> str:
        if part.kind == "text":
            name = "output_text"
            fields["logprobs"] = token_scores(self.reply.model, scored)
        elif part.kind == "call":
            name = "function_call_arguments"
        else:
            name = "reasoning_summary_text" if self._as_summary else "reasoning_text"
        return self._event(f"{name}.{action}", **self._place(part), **fields)

    def _content(self, part: Part, text: str, scored: Sequence[Step]) -> Json:
        if part.kind == "text":
            scores = token_scores(self.reply.model, scored)
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": scores}
        return {"type": "summary_text" if self._as_summary else "reasoning_text", "text": text}

    def _finished_item(self, part: Part) -> Json:
        cut = self._choice.finish == "length" and part is self._choice.parts[-1]
        status = "incomplete" if cut else "completed"
        if part.kind == "call":
            return self._item(part, status, []) | {"arguments": part.text}
        return self._item(part, status, [self._content(part, part.text, part.scored)])

    def _item(self, part: Part, status: str, content: list[Json]) -> Json:
        item = {"id": ID_PREFIXES[part.kind] + part.key, "status": status}
        if part.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": content}
        if part.kind == "call":
            call = {"call_id": f"call_{part.key}", "name": part.name, "arguments": ""}
            return {"type": "function_call", **item, **call}
        summary, plain = (content, []) if self._as_summary else ([], content)
        return {"type": "reasoning", **item, "summary": summary, "content": plain}
