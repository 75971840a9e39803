"""Text from a patched model, piece by piece, through each host's own generation loop."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ...runtime.errors import HdccError
from ..hosts import choose_host, framework_of
from .folder import load_model, load_tokenizer
from .manifest import read_manifest

COLDEST = 1e-6
"""Below this temperature the likeliest token is taken, since dividing by it can overflow."""


class _Job(NamedTuple):
    write: Callable[[str], None]
    tokens: int
    temperature: float
    seed: int


def open_for_generation(folder: Path, host: str | None, engine: str) -> tuple[Any, Any]:
    """The model, on a GPU if there is one, and its tokenizer."""
    host = choose_host(host or read_manifest(folder).host)
    tokenizer = load_tokenizer(folder, host)
    options: dict[str, Any] = {}
    if host == "transformers":
        import transformers

        transformers.utils.logging.disable_progress_bar()
        options["device_map"] = "auto"
    return load_model(folder, host, engine=engine, **options), tokenizer


def generate(
    model: Any,
    tokenizer: Any,
    prompt: str,
    write: Callable[[str], None],
    *,
    tokens: int,
    temperature: float = 0.0,
    seed: int = 0,
    chat: bool = False,
) -> list[int]:
    """Hand the continuation to `write` as it comes, and return its tokens.

    It ends at an end-of-text token, after `tokens` tokens, or when the model's context is full.
    """
    if prompt != prompt.encode(errors="replace").decode():
        raise HdccError("the prompt is not UTF-8 text")
    if not 0 <= seed < 2**64:
        raise HdccError(f"the seed is from 0 to 2^64 - 1, not {seed}")
    if temperature < COLDEST:
        temperature = 0.0
    if chat and not tokenizer.chat_template:
        raise HdccError("this model has no chat template")
    if chat:
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    opened = chat or bool(tokenizer.bos_token and prompt.startswith(tokenizer.bos_token))
    ids = tokenizer.encode(prompt, add_special_tokens=not opened, verbose=False)
    if not ids:
        raise HdccError("the prompt is empty")
    if context := _context(model):
        if len(ids) >= context:
            raise HdccError(
                f"the prompt has {len(ids)} tokens, and the model's context is {context}"
            )
        tokens = min(tokens, context - len(ids))
    loop = _mlx if framework_of(model) == "mlx" else _transformers
    return loop(model, tokenizer, ids, _Job(write, tokens, temperature, seed))


def _context(model: Any) -> int | None:
    if framework_of(model) == "mlx":
        settings = getattr(model, "language_model", model).args
    else:
        settings = model.config.get_text_config()
    return getattr(settings, "max_position_embeddings", getattr(settings, "n_positions", None))


def _mlx(model: Any, tokenizer: Any, ids: list[int], job: _Job) -> list[int]:
    import mlx.core as mx
    from mlx_lm.generate import stream_generate
    from mlx_lm.sample_utils import make_sampler

    mx.random.seed(job.seed)
    made, sampler = [], make_sampler(job.temperature)
    for piece in stream_generate(model, tokenizer, ids, job.tokens, sampler=sampler):
        job.write(piece.text)
        made.append(piece.token)
    return made


def _transformers(model: Any, tokenizer: Any, ids: list[int], job: _Job) -> list[int]:
    import torch
    from transformers import TextStreamer

    class Streamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            job.write(text)

    torch.manual_seed(job.seed)
    prompt = torch.tensor([ids], device=model.device)
    sampling = {"temperature": job.temperature, "top_k": 0, "top_p": 1.0} if job.temperature else {}
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=job.tokens,
        do_sample=bool(job.temperature),
        pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id,
        streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        **sampling,
    )
    made: list[int] = output[0, len(ids) :].tolist()
    return made
