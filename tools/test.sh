#!/usr/bin/env bash
# Installs every extra, then runs the tests. Arguments go to pytest.
source "$(dirname "$0")/environment.sh"
prepare .venv-test --constraint tests/constraints.txt --editable ".[transformers,mlx,bench,dev]"
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
