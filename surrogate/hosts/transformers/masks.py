"""Reading padding and document boundaries from what a transformers block is called with."""

from typing import Any

import numpy as np
import torch

from ....runtime.errors import HdccError
from ..history import FIRST_TOKEN, PADDING, TOKEN, TokenKinds

INVERTED = ("mpt",)
"""The families whose masks are true where a key is hidden."""


def read_token_kinds(
    mask: Any, positions: Any, batch: int, tokens: int, seen: int, chunked: bool
) -> TokenKinds | None:
    """The kind of each of `tokens` positions that follow `seen` cached ones.

    `mask` is None, [batch, keys], or [batch, heads, tokens, keys] as a tensor or a `BlockMask`.
    Under `chunked` attention, a token that sees nothing before it need not begin a document.
    """
    numbers = positions.tolist() if positions is not None and positions.ndim == 2 else []
    restarts = any(0 in row[0 if seen else 1 :] for row in numbers)
    if mask is None and not restarts:
        return None
    kinds = np.full((batch, tokens), TOKEN, np.int8)
    if restarts:
        kinds[np.broadcast_to(np.array(numbers)[:, -tokens:] == 0, kinds.shape)] = FIRST_TOKEN
    if mask is not None and len(mask.shape) == 2:
        kinds[(mask[:, -tokens:] == 0).numpy(force=True)] = PADDING
    elif mask is not None:
        # A static cache has room after the new keys, and a sliding one has dropped some before.
        offset = min(seen, mask.shape[-1] - tokens)
        rows, queries = np.arange(batch)[:, None], np.arange(tokens)
        real = _sees(mask, rows, queries, queries + offset)
        if tokens > 1 and not chunked:
            follows = _sees(mask, rows, queries[1:], queries[:-1] + offset)
            for row, query in np.argwhere(real[:, 1:] & real[:, :-1] & ~follows):
                if _sees(mask, row, query + 1, np.arange(query + 1 + offset)).any():
                    raise HdccError(
                        f"the attention mask branches at token {query + 1}, "
                        "and a mesh follows one sequence"
                    )
                kinds[row, query + 1] = FIRST_TOKEN
        kinds[~real] = PADDING
    if seen == 0:
        kinds[kinds[:, 0] == FIRST_TOKEN, 0] = TOKEN
    return None if (kinds == TOKEN).all() else kinds


def _sees(mask: Any, rows: Any, queries: Any, keys: Any) -> Any:
    dense = isinstance(mask, torch.Tensor)
    device = mask.device if dense else mask.kv_indices.device
    indices = np.broadcast_arrays(rows % mask.shape[0], queries, keys)
    row, query, key = torch.from_numpy(np.stack(indices)).to(device)
    if not dense:
        return mask.mask_mod(row, torch.zeros_like(row), query, key).numpy(force=True)
    values = mask[row, 0, query, key]
    # An additive mask hides a key with a huge negative number.
    return (values > -1e4 if values.is_floating_point() else values != 0).numpy(force=True)
