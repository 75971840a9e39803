"""The most that a request may ask for. Past any of these, it is refused."""

from ...runtime.generation.constraints import MAX_GRAMMAR_SIZE
from ...runtime.generation.request import MAX_ALTERNATIVES, MAX_STOP_LENGTH, MAX_STOP_STRINGS
from ...runtime.generation.tools.definitions import MAX_TOOLS

BODY_BYTES = 8 << 20
JSON_CONTAINERS = 100_000
"""The objects and arrays of a body, each of which takes time to check."""
SCHEMA_BYTES = MAX_GRAMMAR_SIZE
"""For each schema, regular expression or grammar."""
CHOICES = 128
"""`n`, times the number of prompts."""
MESSAGES = 10_000
TOOLS = MAX_TOOLS
STOPS = MAX_STOP_STRINGS
STOP_CHARACTERS = MAX_STOP_LENGTH
BIASES = 16_384
TOP_LOGPROBS = MAX_ALTERNATIVES
STALL_SECONDS = 60.0
"""How long a client may take to send its body, or to accept one write of the answer."""
