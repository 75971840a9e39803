"""Build step: turn `hdcc.h` into a cffi module, so that importing the runtime parses no C."""

import re
import sys
from pathlib import Path

import cffi

header, output = sys.argv[1:]
text = re.sub(r"#ifdef __cplusplus.*?#endif", "", Path(header).read_text(), flags=re.DOTALL)
ffi = cffi.FFI()
ffi.cdef(re.sub(r"^#.*", "", text, flags=re.MULTILINE))
ffi.set_source("binding", None)
ffi.emit_python_code(output)
