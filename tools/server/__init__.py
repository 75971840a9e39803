"""The HTTP server: OpenAI's and Anthropic's APIs over one model. It needs the `serve` extra."""

from .app import create_app

__all__ = ["create_app"]
