"""Tells which way a transformed function's call has gone, and makes installed ones hot early."""

import contextlib
from unittest import mock

from counts import Counts

import gtrees
from gtrees._api.grad import site
from gtrees._compile import costs


def way_of(call):
    """Returns "proved", "taped" or "jax", and the call's result."""
    ways = []

    def noting(name, way):
        own = getattr(site.Site, name)
        return mock.patch.object(site.Site, name, lambda *x: ways.append(way) or own(*x))

    with noting("_run_python", "taped"), Counts() as counts:
        result = call()
    if counts.fallbacks or not counts.launches:
        return "jax", result
    return ways[0] if ways else "proved", result


@contextlib.contextmanager
def taken_over_at(calls):
    """Inside, gtrees is installed, and takes a transformation over after this many calls."""
    with (
        mock.patch.object(costs, "HOT_TRANSFORMATION_CALLS", calls),
        mock.patch.object(costs, "HOT_CONTROL_FLOW_CALLS", calls),
        mock.patch.object(costs, "pays", lambda *_: True),
        mock.patch.object(site, "_CALLS_TO_COMPILE", 2),
    ):
        gtrees.install()
        try:
            yield
        finally:
            gtrees.uninstall()
