"""What stream.c does, with the stream stored and restored on the way.  stream.py mesh.hdc"""

import sys

import numpy as np
from hdcc.runtime import load

program = load(sys.argv[1])
x = (np.arange(5 * program.width, dtype=np.float32) % 7 - 3).reshape(5, -1)

stream = program.stream()
prompt = stream(x[:3])
stream = program.stream(stream.save())
for row in (*prompt, stream(x[3]), stream(x[4])):
    print(f"{row[0]:.9g}")
