"""The most that a request may ask for. Past any of these, it is refused."""

BODY_BYTES = 8 << 20
JSON_CONTAINERS = 100_000
"""The objects and arrays of a body, each of which takes time to check."""
SCHEMA_BYTES = 256 << 10
"""For each schema, regular expression or grammar."""
CHOICES = 128
"""`n`, times the number of prompts."""
MESSAGES = 10_000
TOOLS = 512
STOPS = 64
STOP_CHARACTERS = 1024
BIASES = 16_384
TOP_LOGPROBS = 20
STALL_SECONDS = 60.0
"""How long a client may take to send its body, or to accept one write of the answer."""
