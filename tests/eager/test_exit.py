"""A program ends as it does under `python`, though its last collections may be skipped."""

import pytest
from checks import run_python

# This exit handler is registered before the command's, so it runs later.
COMMAND = """
import atexit, gc, os
atexit.register(lambda: print(gc.get_freeze_count() > 10_000))
from gtrees.__main__ import main
os.chdir(os.environ["FOLDER"])
main(["script.py"])
"""
# JAX's caches and a cycle hold the script's globals, so that only a collection destroys them.
START = (
    "import jax, sys\njax.own = [jax.jit(lambda x: -x)]; jax.own.append(jax.own); jax.own[0](1)\n"
)

DONE = """
import contextlib
with contextlib.suppress(ImportError):
    import tqdm
    list(bar := tqdm.trange(2))
import io, weakref, ctypes, numpy, scipy.linalg
with open("out", "w") as file:
    file.write("whole")
def batches():
    while True:
        yield 1
next(batch := batches())
text, table, kind = io.StringIO(), weakref.WeakSet([batches]), ctypes.c_int * 7
weakref.finalize(batches, print, "finalized")
print("printed", end=" ")
"""
UNFINISHED = {
    "a file": "file = open('out', 'w'); file.write('whole')",
    "a finalizer": """
class Log:
    def __del__(self, open=open):
        with open("out", "w") as file:
            file.write("whole")
log = Log()
""",
    "a generator": """
def batches(open=open):
    try:
        yield 1
    finally:
        with open("out", "w") as file:
            file.write("whole")
next(batch := batches())
""",
    "a replaced stdout": "sys.stdout = open('out', 'w'); print('whole', end='')",
    "a weak reference": "import weakref; ref = weakref.ref(jax, lambda _: None)",
    "a database": "import sqlite3; base = sqlite3.connect('base')",
    "an unknown extension": """
import importlib.machinery as m, importlib.util as u
module = u.module_from_spec(m.ModuleSpec("video", None))
module.__spec__.loader = m.ExtensionFileLoader("video", "video.so")
""",
    "an HDF5 file": "import h5py; data = h5py.File('data', 'w').create_dataset('x', data=[1])",
    "a thread": "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
    "a progress bar": "import tqdm; bar = tqdm.tqdm(total=2)",
}


def run(folder, script):
    (folder / "script.py").write_text(START + script)
    ended = run_python(COMMAND, FOLDER=str(folder), JAX_PLATFORMS="cpu")
    assert ended.returncode == 0 and "Exception" not in ended.stderr, ended.stderr
    return ended.stdout


def test_a_program_with_nothing_left_to_do_skips_its_last_collections(tmp_path):
    assert run(tmp_path, DONE) == "printed finalized\nTrue\n"
    assert (tmp_path / "out").read_text() == "whole"


@pytest.mark.parametrize("name", UNFINISHED)
def test_whatever_may_act_at_exit_is_left_to_python(tmp_path, name):
    script = UNFINISHED[name]
    for module in {"h5py", "tqdm", "sqlite3"} & set(script.replace(";", "").split()):
        pytest.importorskip(module)
    output = run(tmp_path, script)
    if name == "a replaced stdout":
        assert (tmp_path / "out").read_text() == "wholeFalse\n"
        return
    assert output == "False\n"
    if "whole" in script:
        assert (tmp_path / "out").read_text() == "whole"


STILL_COMPUTING = """
import atexit, concurrent.futures, threading, time
def print_whether_idle():
    before = time.process_time()
    time.sleep(0.4)
    print(time.process_time() - before < 0.2)
atexit.register(print_whether_idle)
early = concurrent.futures.ThreadPoolExecutor(1)
early.submit(int)
import jax, jax.numpy as jnp, gtrees
jax.config.update("jax_num_cpu_devices", 2)
def trip(_, x):
    return jnp.linalg.cholesky(x @ x.T + jnp.eye(300)) / 20
factor = jax.jit(lambda x: jax.lax.fori_loop(0, 600, trip, x))
x, held = jnp.ones((300, 300), device=jax.devices()[1]), []
"""
ENDINGS = {
    "dropped": "factor(x)",
    "of another thread": "threading.Thread(target=lambda: held.append(factor(x))).start()",
    "dropped by another thread": "threading.Thread(target=factor, args=[x]).start()",
    "dropped with its executable": "factor(x); del factor; jax.clear_caches()",
    "dropped by a thread that is older than gtrees": "early.submit(lambda: factor(x).ndim)",
    "dropped by a daemon that still runs": (
        "gtrees._base.internals.clients._SECONDS_FOR_DAEMONS = 200\n"
        "def work(): held.append(factor(x).ndim); time.sleep(600)\n"
        "threading.Thread(target=work, daemon=True).start()\n"
        "while not held: time.sleep(0.01)"
    ),
    "of another thread, beside a daemon": (
        "threading.Thread(target=time.sleep, args=[600], daemon=True).start()\n"
        "threading.Thread(target=lambda: held.append(factor(x))).start()"
    ),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_exit_waits_for_a_call_that_jax_is_still_computing(name):
    """Otherwise OpenBLAS would be unloaded in the middle of it, and could hang."""
    script = STILL_COMPUTING + ENDINGS[name]
    ended = run_python(script, JAX_PLATFORMS="cpu", OPENBLAS_NUM_THREADS="1")
    assert (ended.returncode, ended.stdout) == (0, "True\n"), ended.stderr


WAITING_FOR_EVER = """
import threading, jax, jax.numpy as jnp, gtrees
has_begun, held = threading.Event(), []
def wait(x):
    has_begun.set()
    threading.Event().wait()
call = jax.jit(lambda x: jax.pure_callback(wait, x, x @ x))
threading.Thread(target=lambda: held.append(call(jnp.ones((500, 500)))), daemon=True).start()
has_begun.wait()
"""


def test_exit_does_not_wait_for_a_daemons_callback():
    ended = run_python(WAITING_FOR_EVER, JAX_PLATFORMS="cpu")
    assert ended.returncode == 0, ended.stderr


GIVEN_UP = """
import threading, time, jax, jax.numpy as jnp, gtrees
gtrees._base.internals.clients._SECONDS_FOR_DAEMONS = 0.1
gtrees.install()
hours = jax.jit(lambda x: jax.lax.fori_loop(0, 10**7, lambda _, x: jnp.tanh(x @ x), x))
x, has_begun = jnp.ones((300, 300)), threading.Event()
def work():
    for count in range(1, CALLS + 1):
        hours(x)
        if count == min(CALLS, 32):  # A device's queue is then full, and the next call waits.
            has_begun.set()
    threading.Event().wait()
threading.Thread(target=work, daemon=True).start()
has_begun.wait()
time.sleep(1)
"""


@pytest.mark.parametrize("calls", [1, 100])
def test_exit_gives_up_on_a_daemons_long_calls(calls):
    ended = run_python(f"CALLS = {calls}{GIVEN_UP}", JAX_PLATFORMS="cpu")
    assert ended.returncode == 0, ended.stderr
