"""`python -m gtrees` runs a program as `python` does."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import gtrees
from gtrees import __main__ as command
from gtrees._base import internals
from gtrees._eager import routes

PROGRAM = """
import multiprocessing, os, sys

os.environ["JAX_ENABLE_X64"] = "1"
import equinox, jax, jax.numpy as jnp

def double(x):
    return jnp.asarray(x) * 2

if __name__ == "__main__":
    y = jax.jit(double)(0.5)
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        print(float(workers.apply(double, [y])), y.dtype, type(y) is not type(jnp.zeros(1)))
    with multiprocessing.get_context("fork").Pool(2) as loaders:
        assert sum(jax.jit(double)(x) for x in loaders.imap(float, range(4))) == 12
    print(sys.argv, sys.path[0] == os.path.dirname(__file__), type(equinox.tree_equal).__name__)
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
    assert output == "2.0 float64 True\n['code/train.py', '-m', '--help'] True _Calling\n"


FIRST_LINES = {
    "gtrees": "import gtrees",
    "a part of JAX": "import jax.scipy.special",
    "an old pickle": "import pickle; pickle.loads(b'cgtrees._jit\\njit\\n.')",
}


@pytest.mark.parametrize("name", FIRST_LINES)
def test_whatever_imports_jax_first_installs_gtrees(tmp_path, name):
    (tmp_path / "first.py").write_text(
        f"import os; os.environ['GTREES_MAX_SIGNATURES'] = '7'\n{FIRST_LINES[name]}\n"
        "import jax; f = jax.jit(abs); y = f(f(f(-2))); import gtrees\n"
        "print(y, f.stats().fallbacks, gtrees.config.max_signatures)"
    )
    assert python(tmp_path, "-mgtrees", "first.py") == (0, "2 0 7\n", "")


COLLECTIONS = """
import gc
def collections():
    return sum(each["collections"] for each in gc.get_stats())
before = collections()
import numpy
print(collections() - before <= 1, gc.isenabled(), gc.get_freeze_count() < 1000)
import own
try:
    import numpy.missing
except ImportError:
    print(gc.isenabled())
gc.freeze()
import scipy.linalg
print(gc.get_freeze_count() > 1000)
gc.disable()
import scipy.special
print(gc.isenabled())
"""


def test_only_the_import_of_a_library_pauses_the_collector(tmp_path):
    (tmp_path / "own.py").write_text("import gc; print(gc.isenabled())")
    (tmp_path / "script.py").write_text(COLLECTIONS)
    status, output, errors = python(tmp_path, "-m", "gtrees", "script.py")
    assert (status, output.split()) == (0, [*["True"] * 6, "False"]), errors


SEEDED = """
import os, subprocess, sys
own = "import os; print(hash('a'), os.environ.get('PYTHONHASHSEED'), flush=True)"
exec(own)
subprocess.run([sys.executable, "-c", own])
print(input(), sys.argv[1:], sys.flags.optimize)
"""


def test_each_run_has_the_same_order_in_its_sets(tmp_path, monkeypatch):
    def run():
        status, output, errors = python(tmp_path, "-O", "-mgtrees", "sets.py", "a b", typed="typed")
        *hashes, rest = output.splitlines()
        assert (status, rest) == (0, "typed ['a b'] 1"), errors
        return hashes

    (tmp_path / "sets.py").write_text(SEEDED)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (first, child), (second, other_child) = run(), run()
    assert first == second and first.endswith(" None") and child != other_child
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    chosen, child = run()
    assert chosen == child != first and chosen.endswith(" 7")
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    assert run()[0] != run()[0]


STARTED = """
import os, sys
print(b"PYTHONHASHSEED=" in open("/proc/self/environ", "rb").read(), sys.flags.utf8_mode, end="")
"""


@pytest.fixture
def start(tmp_path):
    """Runs a line of shell with a copy of the command, and says how the script was started."""
    package = Path(gtrees.__file__).parent
    (tmp_path / "gtrees").mkdir()
    for source in package.glob("*.py"):
        shutil.copy(source, tmp_path / "gtrees")
    (tmp_path / "started.py").write_text(STARTED)

    def run(line):
        environment = {"PATH": os.defpath, "PYTHON": sys.executable}
        command = ["bash", "-c", f"{line} -m gtrees started.py"]
        return subprocess.check_output(
            command, cwd=tmp_path, env=environment, text=True, timeout=60
        )

    return run


def test_a_restart_keeps_utf8_mode_where_no_locale_is_set(start):
    assert start("$PYTHON") == "True 1"


@pytest.mark.parametrize(
    "line",
    ["LD_PRELOAD=libm.so.6 $PYTHON", "$PYTHON -E", "PYTHONEXECUTABLE=/missing $PYTHON"],
)
def test_an_unusual_start_is_not_repeated(start, line):
    assert start(line) == "False 1"


def test_a_profiler_further_up_prevents_the_restart(start, tmp_path):
    (tmp_path / "py-spy").symlink_to(shutil.which("bash"))
    assert start("""./py-spy -c '"$@"; true' - timeout 60 $PYTHON""") == "False 1"


def test_start_up_code_runs_once(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('hook', flush=True)")
    assert start("PYTHONPATH=. $PYTHON") == "hook\nFalse 1"


def test_the_seed_outlasts_another_link_to_the_package(start, tmp_path):
    (tmp_path / "started.py").write_text("print(hash('a'))")
    first = start("$PYTHON")
    (tmp_path / "link").hardlink_to(tmp_path / "gtrees" / "_hash_seed.py")
    assert start("$PYTHON") == first


def test_a_package_that_is_run_may_import_gtrees(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train" / "__init__.py").write_text("import gtrees; print(gtrees.stats().calls)")
    (tmp_path / "train" / "__main__.py").write_text("")
    assert python(tmp_path, "-m", "train", "gtrees") == (0, "0\n", "")


def test_the_command_knows_each_routed_package():
    assert {name for name in routes.ROUTES if "." not in name} == {
        "jax",
        *command._IMPORTERS_OF_JAX,
    }


def test_the_report_follows_an_exit_handler_that_precedes_jax(tmp_path):
    early = "import atexit, sys; atexit.register(print, 'bye', file=sys.stderr)\n"
    for rest, text in [("", "did not import JAX"), ("import jax; jax.jit(abs)(1)", "ran 1 of 1")]:
        (tmp_path / "run.py").write_text(early + rest)
        status, _, errors = python(tmp_path, "-m", "gtrees", "--report", "run.py")
        assert status == 0 and errors.startswith("bye\n") and text in errors


WITH_SCIPY = """
import jax, jax.numpy as jnp
from jax.scipy.special import logsumexp
import sys, threading
x = jnp.arange(3.0)
if costs := sys.modules.get("gtrees._compile.costs"):
    costs.HOT_SECONDS = 0
    sys.modules["gtrees._eager.operation"].forget()
for step in range(50):
    weights = jax.scipy.stats.norm.logpdf(x, step / 99)
    total = logsumexp(weights)
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()
print(type(weights) is not type(x), type(total) is not type(x))
print(weights.tolist(), total.tolist(), jax.grad(logsumexp)(x).tolist())
"""


def test_modules_that_jax_imports_late_are_routed(tmp_path):
    (tmp_path / "weigh.py").write_text(WITH_SCIPY)
    _, theirs, _ = python(tmp_path, "weigh.py")
    status, ours, errors = python(tmp_path, "-m", "gtrees", "weigh.py")
    assert status == 0, errors
    is_launched = not internals.fuses_across_barriers(jax.devices()[0])
    assert (ours.splitlines()[0] == "True True") == is_launched
    assert ours.splitlines()[1] == theirs.splitlines()[1]


TYPED = """import jax, jax.numpy as jnp
%load_ext gtrees
x = jax.jit(lambda x: x + 1)(jnp.zeros(2))
x
from gtrees import Array
%timeit -q -n 1 -r 1 any(type(x * 0.5) is Array for _ in range(10**7))
%reload_ext gtrees
print("loaded", type(x) is Array, type(x * 0.5) is Array)
%unload_ext gtrees
print("unloaded", type(jax.jit(lambda x: x + 1)(x)) is Array)
"""


def test_ipython_shell(tmp_path):
    pytest.importorskip("IPython")
    status, output, errors = python(tmp_path, "-m", "IPython", "--simple-prompt", typed=TYPED)
    assert status == 0, errors
    for line in ("Array([1., 1.], dtype=float32)", "loaded True True", "unloaded False"):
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
    jax.linearize(jnp.sin, 1.0)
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
    assert "run.py:4  jax.linearize(jnp.sin, 1.0)" in report
    shares = re.findall(r"^ +([\d.]+) m?s +\d+%  (\S+)", report, re.MULTILINE)
    parts = {name: float(time) for time, name in shares}
    assert report.startswith("The run took ") and len(parts) == 8
    assert parts["imports"] and parts["starting"] and parts["compiling"] + parts["cached"]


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
