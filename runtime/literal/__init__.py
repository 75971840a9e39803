"""The literal engine: the specification in integers, with products by AND and popcount."""

from ..extras import require

require("the literal engine", "compile", "numba")
