#!/usr/bin/env bash
# Installs the compiler. Then it compiles, verifies and times the bundled mesh, and has a whole model
# answer a message with a receipt.
source "$(dirname "$0")/environment.sh"
prepare .venv ".[compile]"
mkdir -p build

show() {
  echo
  (set -x && "$@")
}

show hdcc compile tools/examples/mesh.npz -o build/mesh.hdc
show hdcc verify build/mesh.hdc
show hdcc bench build/mesh.hdc

# Fetching is a step of its own, so that only a Hub out of reach is forgiven, and no failed compile.
model=HuggingFaceTB/SmolLM2-135M-Instruct
printf '\nFetching %s ...\n' "$model"
if ! python - "$model" <<'PYTHON'; then
import sys
from hdcc.compiler.model.checkpoint import open_checkpoint
from hdcc.runtime import HdccError

try:
    open_checkpoint(sys.argv[1])
except HdccError as error:
    sys.exit(str(error))
PYTHON
  echo "The model could not be fetched from the Hugging Face Hub, so the demo ends with the mesh."
  exit 0
fi

show hdcc compile "$model" -o build/model.hdc
show hdcc generate build/model.hdc "Why is the sea salty?" --chat --tokens 64 --receipt build/receipt.json
show env HDCC_ISA=portable hdcc verify build/model.hdc --receipt build/receipt.json
printf '\nTo go on, run: .venv/bin/hdcc chat build/model.hdc\n'
