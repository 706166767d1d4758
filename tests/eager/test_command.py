"""`python -m gtrees` runs a program as `python` does."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import gtrees
from gtrees import __main__ as command
from gtrees._base import internals

PROGRAM = """
import multiprocessing, os, sys

os.environ["JAX_ENABLE_X64"] = "1"
import equinox, jax, jax.numpy as jnp

def double(x):
    return jnp.asarray(x) * 2

if __name__ == "__main__":
    y = jax.jit(double)(0.5)
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        print(float(workers.apply(double, [y])), y.dtype, type(y).__module__)
    with multiprocessing.get_context("fork").Pool(2) as loaders:
        assert sum(jax.jit(double)(x) for x in loaders.imap(float, range(4))) == 12
    print(sys.argv, sys.path[0] == os.path.dirname(__file__), equinox.tree_equal.__code__.co_name)
    assert __builtins__.len is len
    sys.exit(3)
"""
FAILING = "import sys\nprint(sys.argv, __name__, sys.path[0])\ndef f():\n    1 / 0\nf()\n"


def python(folder, *arguments, typed=None):
    environment = {**os.environ, "PYTHONPATH": str(Path(gtrees.__file__).parent.parent)}
    finished = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**environment, "JAX_PLATFORMS": "cpu", "IPYTHONDIR": str(folder)},
        input=typed,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    return finished.returncode, finished.stdout, finished.stderr


def test_script_with_workers_and_settings(tmp_path):
    pytest.importorskip("equinox")
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").write_text(PROGRAM)
    status, output, errors = python(tmp_path, "-m", "gtrees", "code/train.py", "-m", "--help")
    assert status == 3, errors
    assert output == "2.0 float64 gtrees\n['code/train.py', '-m', '--help'] True wrapper\n"


WITH_SCIPY = """
import jax, jax.numpy as jnp
from jax.scipy.special import logsumexp
x = jnp.arange(3.0)
for step in range(250):
    weights = jax.scipy.stats.norm.logpdf(x, step / 99)
    total = logsumexp(weights)
print(type(weights).__module__, type(total).__module__)
print(weights.tolist(), total.tolist(), jax.grad(logsumexp)(x).tolist())
"""


def test_modules_that_jax_imports_late_are_routed(tmp_path):
    (tmp_path / "weigh.py").write_text(WITH_SCIPY)
    _, theirs, _ = python(tmp_path, "weigh.py")
    status, ours, errors = python(tmp_path, "-m", "gtrees", "weigh.py")
    assert status == 0, errors
    is_launched = not internals.fuses_across_barriers(jax.devices()[0])
    assert (ours.splitlines()[0] == "gtrees gtrees") == is_launched
    assert ours.splitlines()[1] == theirs.splitlines()[1]


TYPED = """import jax, jax.numpy as jnp
%load_ext gtrees
x = jax.jit(lambda x: x + 1)(jnp.zeros(2))
x
%timeit -q -n 250 -r 1 x * 0.5
%reload_ext gtrees
print("loaded", type(x).__module__, type(x * 0.5).__module__)
%unload_ext gtrees
print("unloaded", type(jax.jit(lambda x: x + 1)(x)).__name__)
"""


def test_ipython_shell(tmp_path):
    pytest.importorskip("IPython")
    status, output, errors = python(tmp_path, "-m", "IPython", "--simple-prompt", typed=TYPED)
    assert status == 0, errors
    for line in ("Array([1., 1.], dtype=float32)", "loaded gtrees gtrees", "unloaded ArrayImpl"):
        assert line in output


@pytest.mark.parametrize("program", [["fail.py"], ["-m", "fail"]])
def test_failure_reads_as_under_python(tmp_path, program):
    (tmp_path / "fail.py").write_text(FAILING)
    *wanted, theirs = python(tmp_path, *program, "-x")
    *got, ours = python(tmp_path, "-m", "gtrees", *program, "-x")
    assert got == wanted and got[0] == 1
    assert ours.splitlines() == [line for line in theirs.splitlines() if "runpy" not in line]


REPORTED = """
import io, sys, jax, jax.numpy as jnp
for _ in range(60):
    jax.grad(jnp.sin)(1.0)
print("done")
"""


@pytest.mark.parametrize(
    ("program", "ending", "status", "last_words"),
    [
        (["run.py"], "sys.stderr = io.StringIO(); sys.exit(3)", 3, ""),
        (["-m", "run"], "1 / 0", 1, "ZeroDivisionError: division by zero\n"),
        (["run.py"], "raise KeyboardInterrupt", -signal.SIGINT, "KeyboardInterrupt\n"),
    ],
)
def test_report_comes_last_and_leaves_the_status(tmp_path, program, ending, status, last_words):
    (tmp_path / "run.py").write_text(REPORTED + ending)
    *got, errors = python(tmp_path, "-m", "gtrees", "--report", *program)
    before, report = re.split(r"\n=+ gtrees report =+\n", errors)
    assert got == [status, "done\n"] and before.endswith(last_words)
    if sys.version_info >= (3, 12):
        assert "run.py:4  jax.grad(jnp.sin)(1.0)" in report
    else:  # Without `sys.monitoring` the report sees only the calls that compile.
        assert re.search(r"run\.py:4  jax\.grad: \d+ compiles? in ", report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a"),
        (["--report"], "name a"),
        (["--fast"], "unknown option"),
        (["no.py"], "open"),
    ],
)
def test_bad_command(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv)
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert message in capsys.readouterr().err
