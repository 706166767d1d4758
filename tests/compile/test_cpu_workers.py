"""The private CPU client with a single worker, which fine-grained subgraphs run on."""

import os

import jax
import numpy as np
import pytest
from checks import assert_replayed, assert_same, both

from gtrees._base import internals
from gtrees._compile import cpu


def threads_started_by(action):
    before = set(os.listdir("/proc/self/task"))
    _kept = action()
    return len(set(os.listdir("/proc/self/task")) - before)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")
def test_xla_sizes_its_thread_pool_from_the_environment(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "8")
    single = threads_started_by(lambda: internals.make_inline_cpu_device(single_worker=True))
    assert os.environ["PJRT_NPROC"] == "8"
    assert threads_started_by(internals.make_inline_cpu_device) >= single + 7


@pytest.mark.parametrize(
    ("draw", "is_on_one_thread"),
    [
        (lambda key: jax.random.gamma(key, 2.0, (4,)), True),
        (lambda key: jax.random.beta(key, 2.0, 3.0, (4,)), False),
        (lambda key: jax.random.normal(key, (2**19,)).max(), False),
    ],
    ids=["one loop", "two loops", "a large kernel"],
)
def test_which_subgraphs_run_on_one_thread(draw, is_on_one_thread, monkeypatch):
    chosen, executable = [], internals.BareExecutable
    monkeypatch.setattr(
        internals, "BareExecutable", lambda *args: chosen.append(args[1]) or executable(*args)
    )
    fast, plain = both(draw)
    keys = [np.uint32([0, seed]) for seed in range(3)]
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same(list(map(fast, keys)), list(map(plain, keys)))
    assert_replayed(fast)
    assert chosen == [cpu._inline_devices()[is_on_one_thread]]
