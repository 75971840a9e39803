"""Checks an installed hdcc as a user meets it, on any system, with no test framework.

    python installed.py [CHECKPOINT]

The server is tried if its extra is installed. With a checkpoint, so is the compiler.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from importlib.util import find_spec
from pathlib import Path

from hdcc.runtime import HdccError, kernel_sets, load
from hdcc.runtime.fast import weight_cache
from hdcc.runtime.text import template

STORED = Path(__file__).parent / "csrc/version-2"
EXPECTED = json.loads((STORED / "expected.json").read_bytes())
HDCC = sys.executable, "-m", "hdcc.tools"


def hdcc(*arguments, given=b"", status=0):
    done = subprocess.run([*HDCC, *map(str, arguments)], input=given, capture_output=True)
    assert done.returncode == status, done.stderr.decode(errors="replace")
    return (done.stderr if status else done.stdout).decode()


def stored_models_keep_their_logits(folder):
    weight_cache.LEAST_BYTES = 1
    for name, expected in EXPECTED.items():
        path = shutil.copy(STORED / f"{name}.hdc", folder / f"{name} é模.hdc")
        for isa in kernel_sets() * 2:
            logits = load(path, threads=3, isa=isa)(expected["tokens"])
            assert hashlib.sha256(logits.tobytes()).hexdigest() == expected["logits_sha256"]
    assert len(list(folder.glob("cache/weights/*.packed"))) == len(EXPECTED) * len(kernel_sets())


def the_commands_chat(folder):
    model, greedy = STORED / "llama.hdc", EXPECTED["llama"]["greedy"]
    assert hdcc("chat", model, "--tokens", 24, given=b"Hello\r\n") == greedy + "\n"
    hdcc("generate", model, "Hello", "--temperature", 1, "--receipt", folder / "receipt.json")
    hdcc("verify", model, "--receipt", folder / "receipt.json")
    hdcc("inspect", model)
    hdcc("export", model, "-o", folder / "exported")
    assert (folder / "exported/load/model.c").exists()
    if not find_spec("numba"):
        for command in ("compile", folder), ("verify", model):
            assert "needs the compile extra. Run: " in hdcc(*command, status=1)


def a_template_is_held_to_its_time():
    template.SECONDS, usual = 0.5, template.SECONDS
    try:
        template.render("{{ 7 ** (7 ** (10 + messages | length)) }}", [[]], {})
    except HdccError as error:
        assert "it ran for over" in str(error), error
    else:
        raise AssertionError("the template was not stopped")
    template.SECONDS = usual


def the_server_answers():
    command = [*HDCC, "serve", str(STORED / "llama.hdc"), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1] + "/v1/chat/completions"
            asked = {"messages": [{"role": "user", "content": "Hello"}], "model": "llama"}
            body = json.dumps(asked | {"max_tokens": 24, "temperature": 0}).encode()
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as got:
                [choice] = json.load(got)["choices"]
            assert choice["message"]["content"] == EXPECTED["llama"]["greedy"]
        finally:
            server.terminate()


def the_compiler_compiles(folder, checkpoint):
    counts = "".join(f"The count came to {number}.\n" for number in range(2000))
    (folder / "counts.txt").write_text(counts)
    hdcc("compile", checkpoint, "-o", folder / "model.hdc")
    smaller = "--size", "90kB", "--effort", 0.02, "--text", folder / "counts.txt"
    hdcc("compress", checkpoint, *smaller, "-o", folder / "small")
    for model in "model.hdc", "small":
        assert hdcc("generate", folder / model, "The tide", "--tokens", 8)
    hdcc("chat", folder / "model.hdc", "--tokens", 8, given=b"Hello\n")
    assert not list(folder.glob("hdcc-*")) and not list(folder.glob("*.partial"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ["HDCC_CACHE"] = str(Path(scratch, "cache"))
        stored_models_keep_their_logits(Path(scratch))
        the_commands_chat(Path(scratch))
        a_template_is_held_to_its_time()
        if find_spec("uvicorn"):
            the_server_answers()
        for checkpoint in sys.argv[1:]:
            the_compiler_compiles(Path(scratch), checkpoint)
    print("the installed hdcc works, with", *kernel_sets())
