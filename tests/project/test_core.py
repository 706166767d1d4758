"""Builds and runs the C++ tests in ops/tests. `$CORE_TEST_FLAGS` goes to the compiler."""

import fcntl
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SUITES = sorted(path.name.removesuffix("_test.cc") for path in ROOT.glob("ops/tests/*_test.cc"))


@pytest.fixture(scope="session")
def core_tests():
    folder = ROOT / "build" / "core-tests"
    folder.mkdir(parents=True, exist_ok=True)
    flags = os.environ.get("CORE_TEST_FLAGS", "-O1")
    options = ["-GNinja", "-DGTREES_CORE_TESTS=ON", f"-DCMAKE_CXX_FLAGS={flags}"]
    # Parallel pytest workers share the folder.
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(["cmake", "-S", ROOT / "ops", "-B", folder, *options], check=True)
        subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "core_tests"


@pytest.mark.parametrize("suite", SUITES)
def test_core(core_tests, suite):
    result = subprocess.run([core_tests, f"{suite}."], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr + result.stdout
