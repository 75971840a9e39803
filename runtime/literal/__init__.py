"""The literal engine: the specification in integers, with products by AND and popcount."""
