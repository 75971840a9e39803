"""Threads of the caller's, and the library's own pool."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hdcc.compiler import compile_mesh
from hdcc.runtime import HdccError, InputError, load
from hdcc.tools.benchmarks.shapes import gaussian_inputs, random_mesh


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Large enough that even one token's projections are split between threads."""
    path = tmp_path_factory.mktemp("large") / "large.hdc"
    compile_mesh(random_mesh(4100, "multiscale", 520), gaussian_inputs(1, 32, 4100)).save(path)
    return path


@pytest.mark.parametrize("threads", [1, 3])
def test_eight_threads_on_one_program_equal_the_serial_result(causal, real_inputs, threads):
    program = load(causal, threads=threads)
    inputs = [np.roll(np.tile(real_inputs[0], (4, 1)), i, axis=0) for i in range(64)]
    with ThreadPoolExecutor(8) as pool:
        assert np.array_equal(list(pool.map(program, inputs)), [load(causal)(x) for x in inputs])


def test_one_stream_in_two_threads_is_an_error(causal, real_inputs):
    stream, x = load(causal).stream(), np.tile(real_inputs[0], (100, 1))
    refused, errors, taken = threading.Event(), [], []

    def advance():
        for _ in range(2000):
            if refused.is_set():
                return
            try:
                taken.append(len(stream(x)))
            except HdccError as error:
                errors.append(str(error))
                refused.set()

    with ThreadPoolExecutor(2) as pool:
        for done in [pool.submit(advance) for _ in range(2)]:
            done.result()
    assert "already in use" in errors[0]
    assert stream.position == sum(taken)


def test_many_threads_fork_one_idle_stream(causal, real_inputs):
    stream, x = load(causal).stream(), real_inputs[0]
    stream(x[:9])
    with ThreadPoolExecutor(8) as pool:
        forks = list(pool.map(lambda _: stream.copy()(x[9:]), range(400)))
    assert np.array_equal(forks, [stream(x[9:])] * 400)


@pytest.mark.parametrize("tokens", [1, 7, 25, 131])
def test_the_pool_changes_no_bit(large, tokens):
    x = gaussian_inputs(1, tokens, 4100, seed=1)[0]
    x[tokens // 2] *= 50
    assert load(large, threads=3)(x).tobytes() == load(large)(x).tobytes()


def test_the_pool_names_the_first_bad_value(large):
    stream, x = load(large, threads=3).stream(), gaussian_inputs(1, 200, 4100)[0]
    x[[77, 130], 9] = np.inf
    with pytest.raises(InputError, match="token 77, channel 9"):
        stream(x)
    assert stream.save() == stream.runner.stream().save()


def test_an_idle_pool_sleeps_and_a_forked_one_works(python, large):
    code = """
import os, sys, time
import numpy as np
from hdcc.runtime import load

program = load(sys.argv[1], threads=2)
x = np.ones((100, program.width), np.float32)
expected = program(x)
for _ in range(2):
    if not (child := os.fork()):
        same = np.array_equal(program(x), expected)
        del program
        os._exit(not same)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(program(x), expected)
time.sleep(0.3)
before = time.process_time()
time.sleep(0.5)
assert time.process_time() - before < 0.1
"""
    python(code, large)
