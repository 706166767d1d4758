"""Lets a CPU stand in for a GPU under `gtrees.jit`: it gets its passes, and emulates kernels."""

import functools

import emulator
import jax
import numpy as np
import running
from jax.extend.core import Primitive
from jax.interpreters import mlir

from gtrees._kernel import launch
from gtrees._plan import partition

_sources, _loaded = {}, set()
# The passes would take a callback for one of the user's, so it hides in a primitive.
_launch = Primitive("emulated_kernel")
_launch.multiple_results = True
_launch.def_abstract_eval(lambda *_, key: [jax.core.ShapedArray(*x) for x in _sources[key].outputs])


def _emulate(*inputs, key):
    source = _sources[key]._replace(inputs=range(len(inputs)))
    types = [jax.ShapeDtypeStruct(*each) for each in source.outputs]

    def run(*arrays):
        assert key in _loaded
        return emulator.run(source, arrays)

    return jax.pure_callback(run, types, *inputs)


def _lower(context, *inputs, key):
    return mlir.lower_fun(_emulate)(context, *inputs, key=key)


def _compiler(source, device):
    _sources[launch.key_of(source, device)] = source
    return bytes


mlir.register_lowering(_launch, _lower)


def stand_in(monkeypatch):
    @functools.cache
    def card_of(_):
        """A GPU is started on first use. That reads a result, which cannot be done in a trace."""
        np.asarray(jax.jit(lambda: 0)())
        return running.H100

    monkeypatch.setattr(partition, "_makes_graphs", lambda _: True)
    monkeypatch.setattr(partition, "_PLATFORMS_THAT_GAIN", ("gpu", "cpu"))
    monkeypatch.setattr(launch, "card_of", card_of)
    monkeypatch.setattr(launch, "_compiler", _compiler)
    monkeypatch.setattr(launch, "_load_code", lambda *_: None)
    monkeypatch.setattr(launch, "_loaded", _loaded)
    monkeypatch.setattr(launch, "call", lambda key, inputs, *_: _launch.bind(*inputs, key=key))
