"""Control tokens: which they are, and how a prompt gets only those that its template wrote.

Before a chat is rendered, each control token in the template's source is put between two copies of
a secret mark. However the template then cuts and joins the caller's strings, they cannot form that
mark. So in the rendered text a marked token is a token, and any other is only its characters.
"""

import re
import secrets
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import groupby, islice
from operator import itemgetter
from os.path import commonprefix

from tokenizers import AddedToken, Tokenizer

BRACKETED = re.compile(r"\s*(<.*\w.*>|\[.*\w.*\])\s*")
HTML_TAG = re.compile(
    r"</?(a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong"
    r"|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
"""Gemma has these as added tokens, and they are ordinary text."""
REPLY_TAG = re.compile("think|thought|reasoning|answer|(tool|function).?call|arg_", re.IGNORECASE)
"""Matches the names of tags that a model writes within a reply."""
SEARCHED_FOR = re.compile(r"""['"]([^'"]+)['"]\s+(?:not\s+)?in\b|split\(\s*['"]([^'"]+)['"]""")
"""Finds the strings that a template looks for, as in `'</think>' in content`."""


def secret_mark() -> str:
    """Digits pass unchanged through `tojson`, `repr`, `trim` and changes of case."""
    return str(10**23 + secrets.randbelow(9 * 10**23))


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """Matches as a tokenizer finds added tokens: the leftmost, and of those the longest."""
    return re.compile(_trie(sorted(names)) or "(?!)")


def _trie(names: list[str]) -> str:
    """A pattern that reads a shared prefix once, since a tokenizer may have thousands of names."""
    branches = []
    for _, group in groupby(filter(None, names), key=itemgetter(0)):
        shared = commonprefix(alike := list(group))  # noqa: RUF071 (these are not paths)
        branches.append(re.escape(shared) + _trie([name[len(shared) :] for name in alike]))
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)})" + ("?" if "" in names else "")


class ControlTokens:
    def __init__(
        self, tokenizer: Tokenizer, templates: str, named: Collection[str], stops: Collection[int]
    ) -> None:
        """`templates` is the source of the chat templates, and `named` holds `eos_token` etc."""
        self._tokenizer = tokenizer
        self.added: dict[int, AddedToken] = {
            token: added
            for token, added in tokenizer.get_added_tokens_decoder().items()
            if not (added.special and tokenizer.encode_special_tokens)
        }
        """The added tokens that the tokenizer looks for in a text."""
        self.ids: dict[str, int] = {
            added.content: token
            for token, added in self.added.items()
            if added.special
            or added.content in named
            or (token in stops and added.content.strip())
            or _is_tag(added.content, templates)
        }
        """The control tokens, by name."""
        searched = {one or other for one, other in SEARCHED_FOR.findall(templates)}
        self.reply_tags = frozenset(
            name
            for name, token in self.ids.items()
            if token not in stops
            and name not in named
            and (name in searched or (REPLY_TAG.search(name) and not self.added[token].special))
        )
        """Those that stay tokens in an assistant's message, as `<think>` and `<tool_call>` do."""
        self._names = {token: name for name, token in self.ids.items()}
        self._any = any_of(self.ids)
        self._own, self._typed = secret_mark(), secret_mark()
        self._marked = re.compile(f"({self._own}|{self._typed})({self._any.pattern})\\1")

    def mark(self, text: str, only: Collection[str] | None = None) -> str:
        """Marks the control tokens in `text` as tokens; with `only`, the rest as typed text."""

        def marked(found: re.Match[str]) -> str:
            mark = self._own if only is None or found[0] in only else self._typed
            return mark + found[0] + mark

        return self._any.sub(marked, text)

    def count(self, text: str, most: int) -> int:
        """How many control tokens the text spells out, counting no further than `most`."""
        return len(list(islice(self._any.finditer(text), most)))

    def unmarked(self, rendered: str) -> Counter[str]:
        """The control tokens that were put together from pieces while the template ran."""
        return Counter(self._any.findall(self._marked.sub("\0", rendered)))

    def mark_unmarked(self, rendered: str, names: Collection[str]) -> str:
        parts = self._marked.split(rendered)  # a text, then a mark and its token, and so on
        parts[0::3] = [self.mark(text, names) for text in parts[0::3]]
        parts[2::3] = [name + mark for mark, name in zip(parts[1::3], parts[2::3], strict=True)]
        return "".join(parts)

    def replace_outside(self, text: str, characters: str) -> str:
        """Replaces each of `characters` with a tilde, except within whole control tokens."""
        pattern = f"({self._any.pattern})|[{re.escape(characters)}]"
        return re.sub(pattern, lambda found: found[1] or "~", text)

    def without_marks(self, rendered: str) -> str:
        return rendered.replace(self._own, "").replace(self._typed, "")

    def encode(self, rendered: str) -> list[int]:
        """The tokens of a marked text. With nothing typed in it, they are the tokenizer's own."""
        tokens: list[int] = self._tokenizer.encode(
            self.without_marks(rendered), add_special_tokens=False
        ).ids
        found = Counter(self._names[token] for token in tokens if token in self._names)
        marked = Counter(name for mark, name in self._marked.findall(rendered) if mark == self._own)
        if self._typed not in rendered and found <= marked:
            return tokens
        return self._encode_only_marked(rendered)

    def _encode_only_marked(self, rendered: str) -> list[int]:
        parts = self._marked.split(rendered)
        text = self.without_marks(parts[0])
        for mark, name, after in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            text += self._alias(self.ids[name]) if mark == self._own else name
            text += self.without_marks(after)
        tokenizer, real_ids = self._aliased
        tokens: list[int] = []
        for token in tokenizer.encode(text, add_special_tokens=False).ids:
            tokens += [real_ids[token]] if token in real_ids else self._as_text(token)
        return tokens

    def _alias(self, token: int) -> str:
        return f"\0{self._own}:{token}\0"

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows control tokens only by secret names, and its ids for added ones.

        Encoding the text between the tokens piece by piece would not do, since SentencePiece
        treats the start of a text differently, and a token may take the spaces beside it.
        """
        original = self._tokenizer
        tokenizer = Tokenizer(original.model)  # The two share the vocabulary's memory.
        tokenizer.normalizer, tokenizer.pre_tokenizer = original.normalizer, original.pre_tokenizer
        added = self.added | {
            token: AddedToken(
                self._alias(token), lstrip=a.lstrip, rstrip=a.rstrip, normalized=False
            )
            for token, a in self.added.items()
            if token in self._names
        }
        tokenizer.add_tokens(list(added.values()))
        new_ids = {a.content: new for new, a in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {new_ids[a.content]: token for token, a in added.items()}

    def _as_text(self, token: int) -> list[int]:
        """A vocabulary may also reach a control token by its merges, which are then undone."""
        model, name = self._tokenizer.model, self._names.get(token)
        if name is None or name == getattr(model, "unk_token", "<unk>"):
            return [token]
        return [piece.id for character in name for piece in model.tokenize(character)]


def _is_tag(name: str, templates: str) -> bool:
    """Whether an added token is markup, though it is not flagged as special.

    Qwen's `<tool_call>` is, and so is `<|im_start|>` in many fine-tunes. A run of spaces is not,
    nor is a word that was added to the vocabulary.
    """
    if name in templates and re.search(r"\w", name) and re.search(r"[^\w\s]", name):
        return True
    return bool(BRACKETED.fullmatch(name)) and not HTML_TAG.fullmatch(name)
