#!/usr/bin/env bash
# Installs the core, then compiles, verifies and times the bundled mesh.
source "$(dirname "$0")/environment.sh"
prepare .venv .
mkdir -p build
set -x
hdcc compile tools/examples/mesh.npz -o build/mesh.hdc
hdcc verify build/mesh.hdc
hdcc bench build/mesh.hdc
