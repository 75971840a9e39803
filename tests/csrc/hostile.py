"""Crafted artifacts: each has a correct hash, and one thing wrong."""

import hashlib
import struct

import numpy as np
from hdcc.runtime.fast.native import lib
from hdcc.runtime.format.artifact import HEADER, OPERATION
from hdcc.runtime.format.ir import Opcode

from .write_vectors import Draft

MALFORMED, OVER_LIMIT, MAY_OVERFLOW = lib.HDCC_MALFORMED, lib.HDCC_OVER_LIMIT, lib.HDCC_MAY_OVERFLOW
CODE, COUNT, SPARE, WIDTH, PARAMETER, ARGUMENT = 0, 1, 2, 4, 8, 24


def sealed(body):
    body = bytearray(body)
    struct.pack_into("<I", body, 12, len(body) + 32)
    return bytes(body + hashlib.sha256(body).digest())


def sound():
    """1 gather, 2 clip, 3 lag, 4 decay, 5 narrow, 6 constant, 7 project: blobs 64 bytes apart."""
    d = Draft(5, 30)
    memory = d.map(Opcode.DECAY, d.map(Opcode.LAG, d.q32(d.turned(0)), tokens=2), shift=1)
    d.product(d.operand(memory, "8", centres=1), d.weights(5, 5, 4), 4, -9)
    return d.data()


def field(operation, offset):
    return HEADER.size + OPERATION.size * operation + offset


def _blob(number):
    return field(8, 0) + 64 * number


PATCHES = {
    "version": (lib.HDCC_UNKNOWN_VERSION, 8, "I", 3),
    "no-operations": (OVER_LIMIT, 16, "I", 0),
    "operation-count-wraps": (OVER_LIMIT, 16, "I", 2**32 // OPERATION.size + 9),
    "operations-past-the-end": (MALFORMED, 16, "I", 1024),
    "exponent": (MALFORMED, 20, "i", 61),
    "least-exponent": (MALFORMED, 20, "i", -(2**31)),
    "few-input-bits": (MALFORMED, 24, "I", 23),
    "many-input-bits": (MALFORMED, 24, "I", 47),
    "blocks": (MALFORMED, 28, "i", 3),
    "name-wraps": (OVER_LIMIT, 36, "I", 2**32 - 1),
    "name-past-the-end": (MALFORMED, 36, "I", 1024),
    "zero-in-name": (MALFORMED, 36, "I", 4),
    "record-wraps": (OVER_LIMIT, 40, "I", 2**32 - 32),
    "record-over-a-blob": (MALFORMED, 40, "I", 2),
    "bytes-before-the-record": (MALFORMED, 40, "I", 0),
    "header-spare": (MALFORMED, 63, "B", 1),
    "opcode": (MALFORMED, field(2, CODE), "B", len(Opcode)),
    "last-opcode": (MALFORMED, field(2, CODE), "B", 255),
    "no-input": (MALFORMED, field(0, CODE), "B", Opcode.CONSTANT),
    "second-input": (MALFORMED, field(6, CODE), "B", Opcode.INPUT),
    "no-arguments": (MALFORMED, field(2, COUNT), "B", 0),
    "many-arguments": (MALFORMED, field(2, COUNT), "B", 255),
    "operation-spare": (MALFORMED, field(2, SPARE), "H", 256),
    "no-width": (OVER_LIMIT, field(1, WIDTH), "I", 0),
    "width": (OVER_LIMIT, field(1, WIDTH), "I", 2**16 + 1),
    "width-times-four-wraps": (OVER_LIMIT, field(6, WIDTH), "I", 2**30 + 5),
    "negative-width": (OVER_LIMIT, field(0, WIDTH), "i", -1),
    "blob-past-the-end": (MALFORMED, field(6, WIDTH), "I", 2**16),
    "wider-than-its-argument": (MALFORMED, field(2, WIDTH), "I", 6),
    "update-of-another-width": (MALFORMED, field(0, WIDTH), "I", 6),
    "own-argument": (MALFORMED, field(2, ARGUMENT), "H", 2),
    "later-argument": (MALFORMED, field(2, ARGUMENT), "H", 65535),
    "unused-argument": (MALFORMED, field(2, ARGUMENT + 14), "H", 1),
    "unused-parameter": (MALFORMED, field(2, PARAMETER + 12), "i", 1),
    "lag-of-q64": (MALFORMED, field(3, ARGUMENT), "H", 1),
    "project-of-no-operand": (MALFORMED, field(7, ARGUMENT), "H", 4),
    "operand-as-addend": (MALFORMED, field(7, ARGUMENT + 2), "H", 5),
    "q32-as-addend": (MALFORMED, field(7, ARGUMENT + 2), "H", 4),
    "input-as-addend": (MALFORMED, field(7, ARGUMENT + 2), "H", 0),
    "clip-bits": (MALFORMED, field(2, PARAMETER), "i", 30),
    "no-lag": (MALFORMED, field(3, PARAMETER), "i", 0),
    "long-lag": (MALFORMED, field(3, PARAMETER), "i", 1025),
    "no-decay": (MALFORMED, field(4, PARAMETER), "i", 0),
    "slow-decay": (MALFORMED, field(4, PARAMETER), "i", 25),
    "operand-bits": (MALFORMED, field(5, PARAMETER), "i", 12),
    "centre-shift": (MALFORMED, field(5, PARAMETER + 4), "i", 46),
    "escape": (MALFORMED, field(5, PARAMETER + 8), "i", -2),
    "constant-shift": (MALFORMED, field(6, PARAMETER), "i", 31),
    "few-weight-bits": (MALFORMED, field(7, PARAMETER), "i", 1),
    "many-weight-bits": (MALFORMED, field(7, PARAMETER), "i", 17),
    "planes-past-the-end": (MALFORMED, field(7, PARAMETER), "i", 16),
    "gather-index": (MALFORMED, _blob(0) + 8, "H", 5),
    "gap": (MALFORMED, _blob(1) - 1, "B", 1),
    "gain": (MALFORMED, _blob(1) + 10, "B", 16),
    "muted-centre": (MALFORMED, _blob(1) + 10, "B", 255),
    "large-row-exponent": (MALFORMED, _blob(3) + 5, "b", 25),
    "small-row-exponent": (MALFORMED, _blob(3) + 9, "b", -101),
    "padding-bits": (MALFORMED, _blob(3) + 10, "B", 0x20),
}


def _repeat(d, code, times):
    for _ in range(times):
        last = len(d.operations) - 1
        d.map(code, *[last] * (1 if code is Opcode.RELU else 2))


def _many_weights(d):
    """Claims 2^33 bytes of planes, which is 0 in 32 bits."""
    planes = {"multipliers": np.zeros(1), "exponents": np.zeros(1), "planes": np.zeros(1)}
    addend = d.map(Opcode.RELU, 0)
    d.push(Opcode.PROJECT, 2**16, d.operand(0, "16"), addend, bits=16, **planes)


def _q32_sum(d):
    d.q32(0, 29)
    _repeat(d, Opcode.ADD, 1)


BUILT = {
    "operations": (OVER_LIMIT, 1, lambda d: _repeat(d, Opcode.RELU, 1024)),
    "channels": (OVER_LIMIT, 2**16, lambda d: _repeat(d, Opcode.RELU, 16)),
    "state": (OVER_LIMIT, 2**16, lambda d: d.map(Opcode.LAG, d.q32(0), tokens=1024)),
    "planes-wrap": (MALFORMED, 2**16, _many_weights),
    "operand-as-update": (MALFORMED, 1, lambda d: d.operand(0, "8")),
    "q32-sum": (MAY_OVERFLOW, 1, _q32_sum),
    "q64-sum": (MAY_OVERFLOW, 1, lambda d: _repeat(d, Opcode.ADD, 17)),
    "product": (MAY_OVERFLOW, 1, lambda d: _repeat(d, Opcode.BIND, 1)),
    "rescaled-sum": (MAY_OVERFLOW, 1, lambda d: d.product(d.operand(0, "8"), [[1]], 2, 24)),
    "gained": (
        MAY_OVERFLOW,
        1,
        lambda d: (d.operand(d.map(Opcode.ADD, 0, 0), "8", 45, -32768, 15), d.zeros(1)),
    ),
}


def crafted():
    """Each file's name, the status that refuses it, and its bytes."""
    for name, (status, at, kind, value) in PATCHES.items():
        body = bytearray(sound()[:-32])
        struct.pack_into("<" + kind, body, at, value)
        yield name, status, sealed(body)
    for name, (status, width, grow) in BUILT.items():
        d = Draft(width, 46)
        grow(d)
        yield name, status, d.data()
