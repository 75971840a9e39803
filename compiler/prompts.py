# ruff: noqa: RUF001
"""Prompts from which a model writes its own text, so that no text of the user's is needed.

Left alone, a model writes mostly one kind of prose, and what is fitted to that fails on the rest.
A prompt steers it into a kind. Some are a few words, which leaves the model free. Others are
whole lines, which a weak model needs to stay in the kind. Those of the kind "chat" are a user's
request, to be put through the model's chat template.

`FITTING` is for fitting and calibration, and `SCORING` for scores and probes. They share nothing.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

Prompts = Mapping[str, Sequence[str]]
"""The prompts of each kind."""

SHARES = {"prose": 0.52, "code": 0.24, "data": 0.06, "languages": 0.06, "chat": 0.4}
"""How much of a mix each kind is, in proportion. A model with no template writes no chats."""


class Prompt(NamedTuple):
    kind: str
    text: str


def mixed(
    prompts: Prompts,
    count: int,
    seed: int = 0,
    *,
    chat: bool = False,
    shares: Mapping[str, float] = SHARES,
) -> list[Prompt]:
    """`count` prompts, with the kinds in their `shares` in any run of them from the start.

    A prompt comes again only after all the others of its kind, in an order set by `seed`.
    """
    random = np.random.default_rng(seed)
    kinds = [kind for kind in prompts if chat or kind != "chat"]
    orders = {kind: random.permutation(len(prompts[kind])) for kind in kinds}
    taken, found = dict.fromkeys(kinds, 0), []
    for _ in range(count):
        kind = min(kinds, key=lambda kind: taken[kind] / shares[kind])
        found.append(Prompt(kind, prompts[kind][orders[kind][taken[kind] % len(orders[kind])]]))
        taken[kind] += 1
    return found


FITTING: Prompts = {
    "prose": (
        *("The", "In", "A", "When", "It", "After", "There", "Many", "This", "On", "For", "By"),
        *("Although", "During", "According to", "One of the", "We", "If you", "I", "She", "Why"),
        "The city was founded in",
        "The river rises in the",
        "The war ended in",
        "The species is found in",
        "The album was released in",
        "The university was established",
        "In mathematics, a",
        "In physics, the",
        "In economics, the term",
        "Under the constitution, the",
        "The immune system",
        "The church was built in the",
        "By the end of the nineteenth century,",
        "The empire reached its greatest extent under",
        "Born in a small town, he",
        "The team won the championship after",
        "Officials said on Tuesday that",
        "The court held that the",
        "Abstract: We study",
        "Patients who received",
        "Shares of the company fell",
        "Preheat the oven to",
        "Dear Mr.",
        "Chapter 1\n\n",
        '"I never meant to tell you," she said,',
        "He had not been home for years, and",
        "It was late in the evening when I",
        "I confess that I had long been",
        "My dear sister, you will be glad to hear that",
        "The old man looked at me with",
        "Once there was a",
        "Thus passed the winter; and when at length the spring returned, my",
        "Honestly, I",
        "Q: What is the",
        "Question: How many",
        "Here are five ways to",
        "Write a short",
        "Given the following",
        "Step 1:",
        "Review: I bought this",
        "Rewrite the paragraph below so that it is",
        "Task: Suggest a title for the following text.\n\n",
        "Describe the steps needed to",
        "I am writing to ask whether",
        "It was not until the following morning, when the storm had spent itself and the\nvillage",
        "“You are mistaken,” replied",
        "I cannot describe to you the feelings with which",
        "Her father, who had been a merchant,",
        "The king's army marched",
        "The treaty, signed in",
        "The population was",
        "The company was acquired in",
        "The parliament consists of",
        "The theory was first proposed by",
        "The network began broadcasting in",
        "The region's climate is",
        "His early work was",
        "The doctrine of",
        "An algorithm is said to be",
        "In the second half of the game,",
        "Most of these cells",
        "The engine was designed to",
        "Subject: Meeting on",
        "Anna: Did you hear about the move?\nTom: No, what happened?\nAnna:",
    ),
    "code": (
        "#!/usr/bin/env python3\n",
        "#include <",
        "    def _",
        "    def __repr__(self):\n",
        '        """Return the',
        "        return result\n\n    def",
        "import os\nimport sys\n\n\ndef",
        "import re\nfrom collections import",
        'def parse(text, strict=False):\n    """',
        "class Reader:\n    def __init__(self, source):\n        self.source = source\n",
        "    def close(self):\n        if self._",
        "        try:\n            value = self.",
        "        except ValueError:\n            raise",
        "    for name, value in items:\n        if",
        '    if not isinstance(data, bytes):\n        raise TypeError("',
        "class Error(Exception):\n    pass\n\n\nclass",
        "    @property\n    def",
        "        # The caller may have",
        "class TestQueue(unittest.TestCase):\n    def test_",
        "import numpy as np\n\n\ndef",
        '__all__ = ["',
        "static int count_lines(const char *text) {\n    int count = 0;\n",
        "function render(items) {\n  const list = [];\n  for (",
        "public class Account {\n    private final String name;\n\n    public",
        'package main\n\nimport "fmt"\n\nfunc',
        "pub fn longest(words: &[String]) -> usize {\n    let mut",
        "SELECT name, COUNT(*) AS total\nFROM orders\n",
        '#!/bin/sh\nset -e\n\nfor file in "$@"; do\n',
        '<!DOCTYPE html>\n<html>\n<head>\n  <meta charset="utf-8">\n',
    ),
    "data": (
        '{"id": 1, "name": "Alder", "tags": ["tree"]}\n{"id": 2, "name": "',
        '{\n  "name": "',
        "date,city,low,high\n2019-03-01,Oslo,-4,2\n2019-03-02,Oslo,-6,1\n",
        "| Year | Title | Role |\n| --- | --- | --- |\n| 1998 |",
        "server:\n  host: localhost\n  port: 8080\n",
        "2021-06-14 09:12:03 INFO worker started\n2021-06-14 09:12:04 WARN",
        '<?xml version="1.0"?>\n<catalog>\n  <item id="1">\n',
        "12 + 7 = 19\n25 - 9 = 16\n",
        "Let $x$ be a real number with $x^2 - 3x + 2 = 0$. Then",
        "References\n\n[1]",
    ),
    "languages": (
        "La ville se trouve au bord du fleuve, et ses habitants vivent surtout",
        "Hier soir, nous avons",
        "Die Stadt liegt am Ufer des Flusses, und ihre Einwohner leben vor allem",
        "El gobierno anunció el martes que las nuevas medidas",
        "Quando ero bambino, passavo le estati",
        "A história do país começa com",
        "Het museum is gevestigd in een oud",
        "Город расположен на берегу реки, и его жители",
        "这座城市位于河边，人口大约",
        "昨日は朝から雨が降っていたので、",
        "تقع المدينة على ضفة النهر، ويعمل",
        "Pada hari Senin, pemerintah mengumumkan bahwa",
    ),
    "chat": (
        *("Hello", "Hey there", "hi, how are you?", "Good morning!", "Thanks!", "Who are you?"),
        *("Help", "What can you do?", "Tell me a joke.", "Tell me a story.", "What is 17 + 26?"),
        "What is the capital of Canada?",
        "Who wrote Hamlet? Answer in a few words.",
        "Is a whale a fish? Yes or no.",
        "Why do leaves change colour in autumn?",
        "Explain how vaccines work.",
        "What caused the fall of the Roman Empire?",
        "What is the difference between a stock and a bond?",
        "Give me three tips for sleeping better.",
        "Suggest a name for a bakery.",
        "Plan a weekend in Lisbon.",
        "How do I make pancakes?",
        "I feel nervous about my interview tomorrow. Any advice?",
        "Write a short poem about the sea.",
        "Write an email to my landlord about a broken heater.",
        "Write a product description for a steel water bottle.",
        "Write a Python function that reverses a string.",
        "How do I list hidden files in Linux?",
        "What is wrong with this code?\n\nfor i in range(3)\n    print(i)",
        "Translate into Spanish: The train leaves at eight.",
        "Make this more formal: sorry, can't come, something came up",
        "Fix the grammar: She don't like when peoples is late.",
        "Is this review positive or negative?\n\nThe room was clean, but the staff ignored us.",
        "Summarise in one sentence: The council voted to close the bridge for repairs. The work "
        "will take six months, and a ferry will run in the meantime.",
        "My order number is 58213 and my name is Priya. What is my order number?",
        "A shop sells pens at 3 dollars each. How much do 14 pens cost?",
        "List the planets as a table.",
        "Quelle est la plus haute montagne du monde ?",
    ),
}

SCORING: Prompts = {
    "prose": (
        "The island was first settled",
        "Volcanoes form where",
        "The minister told reporters that",
        "She opened the letter slowly, and",
        "Before you paint a wall,",
        "Most historians agree that",
        "Last summer my brother and I",
        "Researchers have long wondered whether",
    ),
    "code": (
        "def merge(left, right):\n    result = []\n    while left and right:\n",
        "import json\nimport logging\n\n\nclass Settings:\n    def load(self, path):\n",
        "    def remove(self, key):\n        node = self.root\n        while",
        "int main(int argc, char **argv) {\n    if (argc < 2) {\n",
        "const total = (cart) => {\n  let sum = 0;\n",
        "CREATE TABLE books (\n    id INTEGER PRIMARY KEY,\n",
    ),
    "data": (
        '[\n  {"city": "Lima", "population": 9700000},\n  {"city": "',
        "item,price,stock\nhammer,12.50,40\nsaw,18.00,12\n",
        "| Element | Symbol | Number |\n| --- | --- | --- |\n| Helium | He | 2 |\n",
        "[database]\nuser = reader\ntimeout = 30\n",
    ),
    "languages": (
        "Le lendemain matin, elle est partie sans dire",
        "Am nächsten Morgen fuhr sie mit dem Zug nach",
        "Los científicos descubrieron que el agua del lago",
        "Утром мы вышли из дома и",
        "今天早上，我和朋友一起去",
    ),
    "chat": (
        "Hi!",
        "What is the capital of France?",
        "Why is the sky blue?",
        "Write a Python function that tells whether a number is prime.",
        "Give me two ideas for a quick dinner.",
        "Write a four-line poem about snow.",
        "Rewrite this politely: send me the file now",
        "My locker code is 7294. Please repeat it back to me.",
    ),
}

REQUEST_STARTS = (
    *("What", "What is", "What are", "What's the", "What should", "What would", "What caused"),
    *("How", "How do", "How can I", "How does", "How do I", "How should", "How did", "Why"),
    *("Why do", "Why is", "Why does", "Why did", "Who", "When", "Where", "Which", "Is", "Is it"),
    *("Are", "Do", "Does", "Should I", "Can you", "Can you explain", "Could you", "Please"),
    *("Explain", "Explain why", "Explain how", "Describe", "Compare", "Summarize the", "List"),
    *("Give me", "Give me some", "Suggest", "Recommend", "Plan a", "Help me", "Create a"),
    *("Tell me", "Tell me about", "Tell me a", "Write a", "Write a short", "Write an"),
    *("Write a story about", "Write a poem", "Write an email", "Write a Python", "Imagine"),
    *("I", "I'm", "I have", "I want to", "I need", "I've been", "My", "We", "Hi,", "If"),
    *("In", "A"),
)
"""The first words of a user's request, which the model then writes for itself."""
