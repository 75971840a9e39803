"""Crafted whole models and saved streams: each has correct hashes, and one thing wrong."""

import hashlib
import struct
from dataclasses import replace

import numpy as np
from hdcc.runtime import load
from hdcc.runtime.fast.native import lib
from hdcc.runtime.format.artifact import DIGEST_SIZE, decode, encode
from hdcc.runtime.format.ir import Opcode
from hdcc.runtime.format.model_file import HEADER, STAGE, Role, Stage, encode_model
from hdcc.runtime.format.tokens import PackedTokens

from .hostile import (
    ARGUMENT,
    MALFORMED,
    MAY_OVERFLOW,
    OVER_LIMIT,
    PARAMETER,
    WIDTH,
    field,
    sealed,
    sound,
)
from .write_hybrid_vectors import associated, bent, convolved
from .write_mixture_vectors import expert, mixed, routed
from .write_model_vectors import GATE, StageDraft, mesh_block, noise, small_model, table

DAMAGED, BAD_STATE = lib.HDCC_DAMAGED, lib.HDCC_BAD_STATE
VOCABULARY, CONTEXT = 7, 80
ENTRY, BLOCK, MESH, HEAD = 2, 3, 4, 5
STAGES = small_model(mesh=True)


def model_of(stages=STAGES, record=None, tokenizer=b"", context=CONTEXT, token_bytes=b""):
    tokens = PackedTokens(tokenizer, token_bytes)
    return encode_model(stages, VOCABULARY, context, record or {}, tokens)


def with_stage(index, stage):
    return [*STAGES[:index], stage, *STAGES[index + 1 :]]


def _patched(data, at, kind, value):
    data = bytearray(data)
    struct.pack_into("<" + kind, data, at, value)
    return bytes(data)


def _hashed(body):
    return body + hashlib.sha256(body).digest()


def _listed(stage, offset):
    return HEADER.size + STAGE.size * stage + offset


FRONT = {
    "version": (lib.HDCC_UNKNOWN_VERSION, 8, "I", 3),
    "one-stage": (OVER_LIMIT, 12, "I", 1),
    "stages": (OVER_LIMIT, 12, "I", 1025 + 2**16),
    "stage-count-wraps": (OVER_LIMIT, 12, "I", 2**32 // STAGE.size + 8),
    "list-past-the-end": (MALFORMED, 12, "I", 1024),
    "size": (DAMAGED, 16, "Q", 100),
    "size-wraps": (DAMAGED, 20, "I", 1),
    "no-vocabulary": (MALFORMED, 24, "I", 0),
    "tokens-without-rows": (MALFORMED, 24, "I", 2**22),
    "vocabulary": (OVER_LIMIT, 24, "I", 2**22 + 1),
    "no-context": (OVER_LIMIT, 28, "I", 0),
    "context": (OVER_LIMIT, 28, "I", 2**20 + 1),
    "context-past-the-positions": (MALFORMED, 28, "I", CONTEXT + 1),
    "record-wraps": (OVER_LIMIT, 32, "I", 2**32 - 1),
    "record-past-the-end": (MALFORMED, 32, "I", 2**22),
    "tokenizer": (OVER_LIMIT, 36, "I", 2**26 + 1),
    "tokenizer-past-the-end": (MALFORMED, 36, "I", 2**26),
    "tokenizer-over-the-hash": (DAMAGED, 36, "I", 1),
    "stops": (OVER_LIMIT, 40, "I", 1025),
    "stops-wrap": (OVER_LIMIT, 40, "I", 2**30),
    "token-bytes": (OVER_LIMIT, 44, "I", 2**26 + 1),
    "token-bytes-past-the-end": (MALFORMED, 44, "I", 2**26),
    "spare": (MALFORMED, 63, "B", 1),
    "no-role": (MALFORMED, _listed(0, 0), "I", 0),
    "role": (MALFORMED, _listed(6, 0), "I", 6),
    "head-as-an-expert": (MALFORMED, _listed(6, 0), "I", Role.EXPERT),
    "roles-out-of-order": (MALFORMED, _listed(MESH, 0), "I", Role.TABLE),
    "no-entry": (MALFORMED, _listed(ENTRY, 0), "I", Role.BLOCK),
    "two-entries": (MALFORMED, _listed(BLOCK, 0), "I", Role.ENTRY),
    "stage-size": (OVER_LIMIT, _listed(1, 4), "I", 2**30 + 1),
    "stage-past-the-end": (MALFORMED, _listed(1, 4), "I", 2**30),
    "bytes-after-the-stages": (MALFORMED, _listed(6, 4), "I", 96),
    "stage-hash": (DAMAGED, _listed(BLOCK, 8), "Q", 0),
}

# The first operation of a kind, and the value for one of its fields.
FIELDS = {
    "rms_norm": [(0, 0), (0, 4), (1, 2), (1, -1), (2, 0), (2, 2**24 + 1)],
    "hadamard": [(0, 5), (0, 7), (0, 13), (1, -1), (1, 61), (2, 31), (3, -1), (3, 56), (WIDTH, 6)],
    "quantise": [(0, 7), (0, 12), (0, 16), (0, 17), (1, -2), (1, 63), (ARGUMENT, 0)],
    "activate": [(0, 19), (0, 31), (1, 1), (WIDTH, 7), (ARGUMENT, 0)],
    "position": [(0, 0), (0, 2**20), (0, 2**20 + 1), (1, -1), (1, 31), (WIDTH, 2**16)],
    "rope": [(0, 1), (0, 5), (0, 1025), (1, 0), (1, 3), (1, 513), (WIDTH, 4), (ARGUMENT, 0)],
    "attend": [(0, 0), (0, 1), (0, 3), (0, 9), (1, -1), (1, 2**20 + 1), (2, 0), (2, 2**30 + 1)],
}


def _operation_fields():
    for name, changes in FIELDS.items():
        index = ENTRY if name == "position" else BLOCK
        role, data = STAGES[index]
        number = [op.name for op in decode(data).operations].index(name)
        for place, value in changes:
            offset = place if place in (WIDTH, ARGUMENT) else PARAMETER + 4 * place
            body = _patched(data[:-DIGEST_SIZE], field(number, offset), "i", value)
            yield f"{name}-{offset}-{value}", with_stage(index, Stage(role, sealed(body)))


def _attention(*widths, heads=1):
    return lambda d: d.attend(*(d.zeros(width) for width in widths), heads=heads)


def _delta_net(*widths, **given):
    return lambda d: associated(d, *(d.zeros(width) for width in widths), **given)


def _many_states(d):
    """A few rows of zeros, and 24 states of 1 MB."""
    keys, values, share = d.zeros(256), d.zeros(1024), d.zeros(1)
    for _ in range(24):
        associated(d, keys, keys, values, share, share)


def _huge(d):
    return d.constants([2**31 - 1] * 6, 30)


def _long_lag(d):
    """8 MB of state, which one stage may have."""
    d.map(Opcode.LAG, d.q32(d.zeros(2000)), tokens=1024)
    d.zeros(6)


def _many_wide_values(d):
    """No table at all, but each token holds 8 values of 256 kB at once."""
    wide = d.picked(0, [0, 1, 2, 3])
    for copies in 8, 8, 8, 8, 4:
        wide = d.push(Opcode.CONCATENATE, d.width(wide) * copies, *[wide] * copies)
    held = [d.q32(wide, bits) for bits in range(7)]
    for value in held:
        wide = d.map(Opcode.FIRST, value, wide)


BLOCKS = {
    "more-keys-than-queries": (MALFORMED, _attention(4, 8, 8)),
    "keys-of-another-width": (MALFORMED, _attention(4, 3, 3)),
    "values-of-another-width": (MALFORMED, _attention(4, 2, 4, heads=2)),
    "uneven-groups": (MALFORMED, _attention(3, 2, 2, heads=3)),
    "wide-head": (MALFORMED, _attention(1025, 1025, 1025)),
    "attending-to-the-input": (MALFORMED, lambda d: d.attend(d.zeros(6), d.zeros(6), 0)),
    "turning-q32": (MALFORMED, lambda d: d.rope(d.q32(0), 2, [1])),
    "quantising-q32": (MALFORMED, lambda d: d.quantised(d.q32(0))),
    "gating-q32": (
        MALFORMED,
        lambda d: d.map(Opcode.ACTIVATE, d.zeros(6), d.q32(0), shift=24, curve=GATE),
    ),
    "turned-too-far": (MAY_OVERFLOW, lambda d: d.rope(_huge(d), 2, [1])),
    "standardised-too-far": (MAY_OVERFLOW, lambda d: d.standardised(_huge(d), centred=1)),
    "rotated-too-far": (MAY_OVERFLOW, lambda d: d.rotated(0, 1, levels=8, bits=55)),
    "quantised-too-far": (
        MAY_OVERFLOW,
        lambda d: d.product(d.quantised(_huge(d)), [[1] * 6], 2, 0),
    ),
    "trellis-of-a-ragged-width": (MALFORMED, lambda d: d.coded(d.quantised(d.zeros(96)), 6, 8)),
    "trellis-of-too-few-bits": (MALFORMED, lambda d: d.coded(d.quantised(d.zeros(64)), 6, 3)),
    "trellis-of-too-many-bits": (MALFORMED, lambda d: d.coded(d.quantised(d.zeros(64)), 6, 13)),
    "decoded-too-far": (
        MAY_OVERFLOW,
        lambda d: d.coded(d.quantised(d.constants([2**31 - 1] * 64, 29)), 6, 8),
    ),
    "queries-unlike-keys": (MALFORMED, _delta_net(4, 2, 4, 2, 2)),
    "values-in-uneven-heads": (MALFORMED, _delta_net(2, 2, 5, 2, 2)),
    "shares-of-other-heads": (MALFORMED, _delta_net(2, 2, 4, 2, 1)),
    "keys-in-uneven-heads": (MALFORMED, _delta_net(5, 5, 4, 2, 2, key_heads=2)),
    "keys-shared-unevenly": (MALFORMED, _delta_net(4, 4, 3, 3, 3, key_heads=2)),
    "wide-key": (MALFORMED, _delta_net(257, 257, 1, 1, 1)),
    "no-epsilon": (MALFORMED, _delta_net(2, 2, 1, 1, 1, root=0)),
    "one-tap": (MALFORMED, lambda d: convolved(d, d.zeros(2), [[1, 1]])),
    "many-taps": (MALFORMED, lambda d: convolved(d, d.zeros(1), [[1]] * 17)),
    "convolving-q32": (MALFORMED, lambda d: convolved(d, d.q32(0), [[1] * 6] * 2)),
    "bending-the-input": (MALFORMED, lambda d: bent(d, 0)),
    "bent-in-tiny-pieces": (MALFORMED, lambda d: bent(d, d.zeros(1), shift=19)),
    "convolved-too-far": (MAY_OVERFLOW, lambda d: convolved(d, _huge(d), [[1 << 30] * 6] * 3, 7)),
    "sinks-of-other-heads": (MALFORMED, _attention(4, 4, 4, 2)),
    "choosing-too-many": (MALFORMED, lambda d: routed(d, d.zeros(2), 3)),
    "choosing-none": (MALFORMED, lambda d: routed(d, d.zeros(2), 0)),
    "many-routes": (MALFORMED, lambda d: routed(d, d.zeros(1025))),
    "routing-q32": (MALFORMED, lambda d: routed(d, d.q32(0))),
    "routed-too-far": (MAY_OVERFLOW, lambda d: routed(d, _huge(d))),
    "no-experts": (MALFORMED, lambda d: mixed(d, d.zeros(6), d.zeros(1))),
    "mixing-too-much": (MAY_OVERFLOW, lambda d: mixed(d, _huge(d), d.zeros(1))),
    "weighing-too-much": (MAY_OVERFLOW, lambda d: mixed(d, d.zeros(6), d.constants([2**25]))),
    "huge-association": (OVER_LIMIT, _delta_net(256, 256, 20_000, 1, 1)),
    "many-associations": (OVER_LIMIT, _many_states),
    "huge-cache": (OVER_LIMIT, _attention(600, 600, 600, heads=600)),
    "huge-workspace": (OVER_LIMIT, _many_wide_values),
}


def _changed(index, **changes):
    role, data = STAGES[index]
    return with_stage(index, Stage(role, encode(replace(decode(data), **changes))))


def _stage(role, width, grow):
    d = StageDraft(width)
    grow(d)
    return d.stage(role)


def _misjoined():
    yield "no-head", STAGES[:HEAD]
    yield "head-short-of-rows", STAGES[:-1]
    yield "table-short-of-rows", STAGES[1:]
    yield "table-of-another-width", with_stage(0, table(noise(2, 5)))
    yield "table-with-no-projection", with_stage(0, _stage(Role.TABLE, 6, lambda d: d.zeros(2)))
    plain_head = _stage(Role.HEAD, 6, lambda d: d.zeros(4))
    yield "tied-to-no-projection", with_stage(HEAD, plain_head)[ENTRY:]
    yield "block-of-another-width", with_stage(MESH, mesh_block(5))
    yield "update-of-another-width", with_stage(MESH, _stage(Role.BLOCK, 6, lambda d: d.zeros(5)))
    yield "entry-of-another-width", with_stage(ENTRY, _stage(Role.ENTRY, 6, lambda d: d.zeros(7)))
    yield "operand-as-logits", with_stage(HEAD, _stage(Role.HEAD, 4, lambda d: d.operand(0, "8")))
    yield "head-of-another-width", with_stage(HEAD, _stage(Role.HEAD, 5, lambda d: d.zeros(4)))
    yield "head-with-a-scale", _changed(HEAD, exponent=1)
    yield "head-that-attends", with_stage(HEAD, _stage(Role.HEAD, 6, _attention(4, 4, 4)))
    remembering = _stage(Role.HEAD, 6, lambda d: d.map(Opcode.PREFIX_MEAN, d.q32(d.zeros(4))))
    yield (
        "head-that-associates",
        with_stage(HEAD, _stage(Role.HEAD, 6, _delta_net(1, 1, 4, 1, 1))),
    )
    yield "head-that-remembers", with_stage(HEAD, remembering)


def _misrouted():
    def with_experts(experts, *firsts, width=6):
        def grow(d):
            for first in firsts:
                mixed(d, d.zeros(width), d.zeros(2), first)
            d.zeros(6)

        return [*with_stage(MESH, _stage(Role.BLOCK, 6, grow)), *experts]

    def made(grow, input_bits=46, exponent=24):
        grow(d := StageDraft(6, input_bits, exponent))
        return with_experts([expert(6), d.stage(Role.EXPERT)], 0)

    two = [expert(6)] * 2
    yield "experts-past-the-last", with_experts(two, 1)
    yield "experts-used-twice", with_experts(two, 0, 0)
    yield "experts-of-another-width", with_experts(two, 0, width=5)
    yield "experts-of-two-widths", with_experts([expert(6), expert(5)], 0)
    yield "expert-that-narrows", made(lambda d: d.zeros(5))
    yield "expert-with-a-scale", made(lambda d: d.zeros(6), exponent=0)
    yield "expert-with-a-small-input", made(lambda d: d.zeros(6), input_bits=45)
    yield "expert-that-attends", made(_attention(6, 6, 6))
    yield "expert-of-experts", made(lambda d: mixed(d, d.zeros(6), d.zeros(1)))


def _token_bytes(spelled, *pairs):
    """The pairs are those of the first tokens, and the rest have no bytes."""
    pairs += ((VOCABULARY, 0),) * (VOCABULARY - len(pairs))
    return np.array(pairs, "<u2").tobytes() + spelled


TOKEN_BYTES = {
    "too-few-numbers": _token_bytes(b"")[:-1],
    "too-few-bytes": _token_bytes(b"a", (VOCABULARY, 2)),
    "bytes-of-no-token": _token_bytes(b"ab", (VOCABULARY, 1)),
    "joined-to-itself": _token_bytes(b"a", (VOCABULARY, 1), (0, 1)),
    "joined-to-a-later-token": _token_bytes(b"a", (VOCABULARY, 1), (2, 0)),
    "joined-to-no-token": _token_bytes(b"a", (VOCABULARY, 1), (65535, 0)),
    "doubling": _token_bytes(b"a" * 9, (VOCABULARY, 9), (0, 0), (1, 1), (2, 2)),
}


def model_with_tokens(**given):
    """A sound one, whose tokens are spelled, joined and empty."""
    pairs = (VOCABULARY, 1), (VOCABULARY, 15), (0, 1), (2, 2), (VOCABULARY, 0), (3, 3)
    token_bytes = _token_bytes(b"a" + bytes(range(15)), *pairs)
    return model_of(record={"stop_tokens": [0, 6]}, token_bytes=token_bytes, **given)


def crafted_models():
    """Each file's name, the status that refuses it, and its bytes."""
    whole = model_of()
    front = _listed(len(STAGES), 1)
    for name, (status, *patch) in FRONT.items():
        yield name, status, _hashed(_patched(whole[:front], *patch)) + whole[front + DIGEST_SIZE :]
    for name, token_bytes in TOKEN_BYTES.items():
        yield name, MALFORMED, model_of(token_bytes=token_bytes)
    for stops in [VOCABULARY], [2, 2], [3, 1]:
        yield f"stops-{stops[0]}", MALFORMED, model_of(record={"stop_tokens": stops})
    for name, stages in *_operation_fields(), *_misjoined(), *_misrouted():
        yield name, MALFORMED, model_of(stages)
    for name, (status, grow) in BLOCKS.items():
        block = _stage(Role.BLOCK, 6, lambda d, grow=grow: (grow(d), d.zeros(6)))
        yield name, status, model_of(with_stage(MESH, block))
    lagging = _stage(Role.BLOCK, 6, _long_lag)
    yield "huge-memory", OVER_LIMIT, model_of([*STAGES[:HEAD], *[lagging] * 3, *STAGES[HEAD:]])
    for name, status, data in [
        ("empty-stage", DAMAGED, b""),
        ("stage-that-is-a-hash", lib.HDCC_NOT_AN_ARTIFACT, bytes(DIGEST_SIZE)),
        ("stage-that-is-a-model", lib.HDCC_OTHER_KIND, whole),
    ]:
        yield name, status, model_of(with_stage(MESH, Stage(Role.BLOCK, data)))
    yield "a-mesh", lib.HDCC_OTHER_KIND, sound()


TOKENS = 3
REMEMBERED = load(model_of(), threads=1).proofs(MESH)[4]
"""The proven range of what the mesh's memories take."""
KEYS = 24 + 4 * TOKENS
MEMORIES = KEYS + TOKENS * 2 * (2 + 4 + 4)
STREAM = {
    "a-mesh's": (3, "B", 1),
    "another-model's": (4, "Q", 0),
    "shorter-than-it-is": (20, "I", TOKENS - 1),
    "longer-than-it-is": (20, "I", TOKENS + 1),
    "length-wraps": (20, "I", 2**30 + TOKENS),
    "token": (KEYS - 4, "I", VOCABULARY),
    "key-exponent": (KEYS, "h", 52),
    "negative-key-exponent": (KEYS, "h", -1),
    "value-exponent": (KEYS + 2, "h", 54),
    "key": (KEYS + 4, "h", 4096),
    "least-key": (KEYS + 10, "h", -4096),
    "value": (KEYS + 12, "h", 1024),
    "least-value": (MEMORIES - 2, "h", -32768),
    "lagged": (MEMORIES, "i", REMEMBERED.high + 1),
    "decayed": (MEMORIES + 8 * TOKENS, "i", REMEMBERED.low - 1),
    "averaged": (MEMORIES + 24 * TOKENS - 4, "i", -(2**31)),
}


def forged_stream(*patches):
    """A saved stream of `model_of()`, with other values at some places."""
    stream = load(model_of(), threads=1).stream()
    stream(np.arange(TOKENS))
    body = stream.save()[:-DIGEST_SIZE]
    for patch in patches:
        body = _patched(body, *patch)
    return _hashed(body)


def crafted_streams():
    """Each one's name, the status that refuses it, and its bytes."""
    for name, patch in STREAM.items():
        yield name, BAD_STATE, forged_stream(patch)
    header, size = forged_stream()[:20], (len(forged_stream()) - 24 - DIGEST_SIZE) // TOKENS
    too_long = struct.pack("<I", CONTEXT + 1) + bytes(size * (CONTEXT + 1))
    yield "past-the-context", BAD_STATE, _hashed(header + too_long)
    yield "cut-short", BAD_STATE, header
    yield "hash", DAMAGED, forged_stream()[:-DIGEST_SIZE] + bytes(DIGEST_SIZE)
