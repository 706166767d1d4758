"""A short run of the differential test. `python tests/differential` makes a long one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from driver import Settings, run_trial

# Between them these have both modes of capture, each with threads and with large arrays.
SEEDS = [1, 2, 4, 5]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_agree_with_jax(seed):
    totals = run_trial(seed, programs=2, calls=600, share_read=0.3)
    assert totals["programs"] == 2 and totals["compared"] > totals["calls"] >= 600
    if Settings.of_seed(seed, 0).capture == "always":
        assert totals["replays"] > 0.8 * totals["calls"]


@pytest.mark.gpu
def test_an_idle_branch_that_xla_puts_after_the_results_does_not_cut_the_program():
    """The second program of this seed has one. A trial counts one launch for each call."""
    assert run_trial(50, programs=2, calls=40, share_read=1)["replays"] > 20


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_agree_with_jax_with_every_loop_as_a_kernel(seed):
    assert run_trial(seed, programs=4, calls=200, share_read=1, kernels="always")["kernels"] > 0


def test_the_command_names_the_seed_of_a_process_that_dies():
    # The worker ends as it imports JAX, which refuses this value.
    result = subprocess.run(
        [sys.executable, Path(__file__).parent, "--programs=1", "--seed=7"],
        env={**os.environ, "JAX_ENABLE_X64": "maybe"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "Seed 7 FAILED" in result.stdout and "crashes 1" in result.stdout
