"""A chat template as the fixed texts that it puts around messages, if that is all it does."""

from collections.abc import Iterator
from typing import NamedTuple

import jinja2
from jinja2 import nodes

from ...runtime import HdccError, Model
from ...runtime.text.template import render

PLAIN_NODES = (
    nodes.Template, nodes.Output, nodes.TemplateData, nodes.Const, nodes.Name, nodes.For, nodes.If,
    nodes.Add, nodes.Concat, nodes.And, nodes.Or, nodes.Not, nodes.Compare, nodes.Operand,
    nodes.Getitem, nodes.Getattr,
)  # fmt: skip
PLAIN_KEYS = (0, "role", "content", "first", "last")
LONGEST_TEMPLATE = 1 << 14
PLACEHOLDER = "\ue000"


class ChatPieces(NamedTuple):
    before_first: str = ""
    """Before the user's first message, if there is no system message."""
    before_system: str = ""
    after_system: str = ""
    before_reply: str = ""
    after_reply: str = ""


def chat_pieces(model: Model) -> ChatPieces | None:
    """The template's syntax shows that it cannot look into a message or count the turns. Rendering
    then shows what it writes: around placeholders, and then in conversations of each shape."""
    template, special = model.text.need_template(), model.text.special_tokens
    trials = [[f" '{n}' of \"{count}\"\n" for n in range(count)] for count in range(1, 9)]
    try:
        if len(template) > LONGEST_TEMPLATE or not _is_plain(jinja2.Environment().parse(template)):
            return None
        chats = [_chat(texts) for texts in ([PLACEHOLDER], [PLACEHOLDER] * 4, *trials)]
        alone, with_system, *rendered = render(template, chats, special)
        (before_first, _), (*pieces, _) = alone.split(PLACEHOLDER), with_system.split(PLACEHOLDER)
        found = ChatPieces(before_first, *pieces) if len(pieces) == 4 else None
    except (jinja2.TemplateError, RecursionError, HdccError, ValueError):
        return None
    return found if found and rendered == [_joined(found, texts) for texts in trials] else None


def _chat(texts: list[str]) -> list[dict[str, str]]:
    """The last is the user's, and so an even number begin with a system message."""
    roles = ["system"] * (len(texts) % 2 == 0) + ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def _joined(pieces: ChatPieces, texts: list[str]) -> str:
    """As the exported program joins them."""
    after = {
        "system": pieces.after_system,
        "user": pieces.before_reply,
        "assistant": pieces.after_reply,
    }
    start = pieces.before_first if len(texts) % 2 else pieces.before_system
    return start + "".join(turn["content"] + after[turn["role"]] for turn in _chat(texts))


def _is_plain(template: nodes.Template) -> bool:
    for node in _within(template):
        if type(node) not in PLAIN_NODES:
            return False
        if isinstance(node, nodes.Getitem | nodes.Getattr) and _key(node) not in PLAIN_KEYS:
            return False
        if isinstance(node, nodes.For) and (
            node.test or node.iter != nodes.Name("messages", "load")
        ):
            return False
        if isinstance(node, nodes.Compare) and not (
            _key(node.expr) == "role" and all(isinstance(o.expr, nodes.Const) for o in node.ops)
        ):
            return False
        deciding = node.test if isinstance(node, nodes.If) else node
        if isinstance(node, nodes.If | nodes.And | nodes.Or | nodes.Not) and "content" in map(
            _key, _within(deciding)
        ):
            return False
    return len([*template.find_all(nodes.For)]) == 1


def _within(node: nodes.Node) -> Iterator[nodes.Node]:
    yield node
    yield from node.find_all(nodes.Node)


def _key(node: nodes.Node) -> object:
    """What the node looks up, if it looks up a constant."""
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        return node.arg.value
    return node.attr if isinstance(node, nodes.Getattr) else None
