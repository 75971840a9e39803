"""How the stored vectors of masks, biases, penalties, min-p and log-probabilities were drawn.

`python -m tests.csrc.write_sampling_vectors FOLDER` writes them. Add to them, and never replace
them.
"""

import sys
from pathlib import Path

import numpy as np
from hdcc.runtime.feeds import MASKING_BIAS, UNIT

from .vector_format import comment
from .write_model_vectors import StageDraft, noise, shown

MOST = 2**31 - 1


def adjusted(case, masks, last):
    """Each adjustment alone, at usual sizes and at its ends, and then all together."""
    biases = (0, -UNIT), (2, 3 * UNIT), (2, 1), (last, 2 * UNIT)
    for seed, given in enumerate(
        [
            *({"min_p": share} for share in (1, 13107, UNIT, 2**32 - 1)),
            *({"repetition": factor} for factor in (1, 45875, 85197, 2**32 - 1)),
            *({"presence": size, "prompt_length": 3} for size in (UNIT, -UNIT, MOST)),
            *({"frequency": size, "prompt_length": 1} for size in (26214, -MOST)),
            {"biases": biases},
            {"biases": ((1, MASKING_BIAS), (1, MOST), (3, -MOST), (4, MOST))},
            *({"mask": mask} for mask in masks),
            {"min_p": 3277, "repetition": 72090, "presence": 19661, "frequency": 6554}
            | {"prompt_length": 2, "biases": biases, "mask": masks[0]},
        ]
    ):
        case.adjust(**given).sample(0, 0, 0, 0).sample(UNIT, 0, 0, seed)
        case.sample(2**32 - 1 if "mask" in given else 2 * UNIT, 5, 58982, seed)
    return case


def sampling():
    yield comment("Equal logits, near ones, far ones, and logits past 2^37 on either side.")
    rows = [[0] * 8, [1, 5, 5, -2, 5, 0, 4, 4], [-3, -2, -2, -9, -7, -2, -4, -5], *noise(3, 8)]
    rows += [[5, 25000, 30000, 7, 1, 0, 2, 3], [-30000, -24000, -25000, -32768] * 2]
    d = StageDraft(8)
    d.times(0, 3 << 29, 9)
    scales = [1, 1, 1, 1, 77, 1, 255, 255], [0, 6, 8, -5, -10, 0, 23, 23]
    case = shown("extremes", d, rows, *scales, 64).run([*range(8), 1, 1, 2, 4, 1, 6, 7, 3])
    yield adjusted(case.log_probabilities(8), [[0x1B6], [0x80]], 7).text

    yield comment("A vocabulary that fills neither its last word of a mask, nor a vector.")
    d = StageDraft(3, 36)
    d.times(d.mapped(d.quantised(d.spread(0, 8)), 269), 1 << 30, 8)
    case = shown("wide", d, noise(4, 3), 1, [0, 2, 4, -3], 64).run([0, 1, 2, 3, 268, 1])
    words = np.random.default_rng(0).integers(2**32, size=9).tolist()
    masks = [words, [0] * 8 + [0xFFFFF000]]
    yield adjusted(case.log_probabilities(0).log_probabilities(2), masks, 268).text


if __name__ == "__main__":
    Path(sys.argv[1], "sampling.txt").write_text("".join(sampling()))
