#!/usr/bin/env bash
# Installs every extra, then runs the tests. Arguments go to pytest.
source "$(dirname "$0")/environment.sh"
prepare .venv-test --constraint tests/constraints.txt --editable ".[transformers,mlx,serve,harness,bench,dev]"
# lm-eval holds chardet at an old and slow release, though it runs with the one that users get.
pip install --quiet --no-deps "chardet>=7"
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
