"""A script prints, warns, logs and ends the same under `python` and under `python -m gtrees`.

The scripts are in scripts/. Their warnings and their log go to stderr, which is compared too.
"""

import importlib.util
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest
from checks import run_command

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture
def run_twice(tmp_path):
    """Gives a function that compares the two runs of a script, and returns their output."""

    def run(script, *, status=0, needs=(), tool=(), **environment):
        if missing := [name for name in needs if importlib.util.find_spec(name) is None]:
            pytest.skip(f"needs {', '.join(missing)}")
        platforms = "cuda,cpu" if jax.default_backend() == "gpu" else "cpu"
        # XLA's own log has the time in each line.
        environment = {"JAX_PLATFORMS": platforms, "TF_CPP_MIN_LOG_LEVEL": "3", **environment}
        environment |= {"KERAS_HOME": str(tmp_path), "COVERAGE_FILE": str(tmp_path / "coverage")}

        def start(name, command):
            command = [sys.executable, *command, *tool, str(SCRIPTS / f"{script}.py")]
            return run_command(command, WITNESS=str(tmp_path / name), **environment)

        with ThreadPoolExecutor() as threads:
            jaxs, ours = threads.map(start, ("jax", "gtrees"), ([], ["-m", "gtrees"]))
        assert jaxs.returncode == status, jaxs.stderr
        assert ours.stderr == jaxs.stderr
        assert ours.stdout == jaxs.stdout
        assert ours.returncode == status
        assert not (tmp_path / "jax").exists()
        parts = [json.loads(line) for line in (tmp_path / "gtrees").read_text().splitlines()]
        assert [name for name, launches in parts if not launches] == []
        return ours

    return run


def test_libraries_that_go_by_the_name_of_the_type(run_twice):
    needs = ["autoray", "einops", "opt_einsum", "tensorboardX"]
    assert "opt_einsum True float32" in run_twice("libraries", needs=needs).stdout


def test_keras(run_twice):
    assert "predicted" in run_twice("keras_model", needs=["keras"], KERAS_BACKEND="jax").stdout


@pytest.mark.parametrize("check", ["0", "1"])
def test_closed_over_arrays_that_change(run_twice, check):
    limits = {"GTREES_MAX_SIGNATURES": "2", "GTREES_MAX_EXECUTABLES": "2"}
    finished = run_twice("closures", GTREES_CHECK=check, GTREES_POOL_LIMIT=str(8 << 20), **limits)
    assert "logged [2. 2. 2. 2.]" in finished.stdout and finished.stdout.endswith("{2.0}\n")


def test_each_way_to_clear_a_cache(run_twice):
    assert "one wrapper [3.0, 3.0, 3.0" in run_twice("caches", needs=["equinox"]).stdout


def test_both_sides_of_each_threshold(run_twice):
    finished = run_twice("thresholds", status=3, GTREES_MAX_SIGNATURES="3")
    assert "100 rows: all" in finished.stdout and "101 rows: 100" in finished.stdout


def test_warnings_and_logs(run_twice):
    finished = run_twice("messages", status=1, needs=["absl"])
    assert "raised 250" in finished.stdout and "lost 0" in finished.stdout
    assert finished.stderr.count("UserWarning: once for this line") == 1


def test_workers(run_twice):
    finished = run_twice("workers", JAX_PLATFORMS="cpu")
    assert finished.stdout.count("exit code 0") == 4


def test_settings_in_the_environment(run_twice):
    settings = {"JAX_ENABLE_X64": "1", "JAX_DEFAULT_PRNG_IMPL": "unsafe_rbg"}
    assert "[]\nfloat32 rbg raise" in run_twice("environment", needs=["equinox"], **settings).stdout


def test_routed_functions(run_twice):
    assert "False" not in run_twice("functions", needs=["yaml"]).stdout


@pytest.mark.parametrize(
    "tool",
    [
        ["cProfile", "-o", "/dev/null"],
        ["coverage", "run"],
        ["pdb", "-c", "tbreak 9", "-c", "continue", "-c", "p x", "-c", "continue", "-c", "quit"],
    ],
    ids=lambda tool: tool[0],
)
def test_under_a_tool(run_twice, tool):
    assert "total 500.0" in run_twice("loop", needs=tool[:1], tool=["-m", *tool]).stdout
