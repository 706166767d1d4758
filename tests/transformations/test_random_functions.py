"""A short run of the comparison that `python tests/transformations` makes at length."""

import collections

import pytest
import trials

from gtrees._proof import lists

SEEDS = range(48)


def test_values_and_effects_are_jaxs():
    ways = collections.Counter()
    for seed in SEEDS:
        is_installed = trials.write(seed).is_installed
        ways.update((is_installed, way) for way in trials.compare(seed))
    assert all(ways[each, way] > 20 for each in (False, True) for way in ("proved", "taped")), ways


def test_an_impure_builtin_on_the_safe_list_is_found_out(monkeypatch):
    monkeypatch.setattr(lists, "PURE_ADDRESSES", {*lists.PURE_ADDRESSES, id(print)})
    seeds = (seed for seed in range(100_000) if _only_prints(trials.write(seed)))
    with pytest.raises(AssertionError, match=r"call . \(proved\)"):
        trials.compare(next(seeds))


def _only_prints(trial):
    body = trial.source.partition("def pair")[2]
    return not trial.is_installed and "print('step')\n    w = w * a\n" in body and "SCALE" in body
