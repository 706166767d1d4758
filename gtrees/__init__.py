"""A faster `jax.jit` for programs that make many small calls."""

import sys as _sys

# `python -m gtrees` comes through here before the script, which must be the first to import JAX.
# While Python looks for the module, its name is the last word before the script's arguments.
_word = _sys.orig_argv[-len(_sys.argv) :][:1]
_is_starting_command = _sys.argv[:1] == ["-m"] and _word in (["gtrees"], ["-mgtrees"])

if _is_starting_command:
    from . import _hash_seed

    _hash_seed.pin()  # It may restart Python, so nothing slow comes before it.

import pkgutil as _pkgutil  # noqa: E402

# In the root of a clone this folder hides the installed package, which has the compiled extension.
__path__ = _pkgutil.extend_path(__path__, __name__)

if not _is_starting_command:
    from . import _pickles  # noqa: F401
    from . import device as device
    from . import memory as memory
    from . import random as random
    from ._api.explain import explain as explain
    from ._api.function import jit as jit
    from ._api.grad import grad as grad
    from ._api.grad import value_and_grad as value_and_grad
    from ._api.grad import vjp as vjp
    from ._api.reset import reset as reset
    from ._api.shapes import pad_to_bucket as pad_to_bucket
    from ._api.shapes import trim as trim
    from ._base.array import Array as Array
    from ._base.array import to_jax as to_jax
    from ._base.config import config as config
    from ._base.stats import stats as stats
    from ._eager.install import install as install
    from ._eager.install import load_ipython_extension as load_ipython_extension
    from ._eager.install import uninstall as uninstall
    from ._eager.install import unload_ipython_extension as unload_ipython_extension

__all__ = [
    "Array",
    "config",
    "device",
    "explain",
    "grad",
    "install",
    "jit",
    "memory",
    "pad_to_bucket",
    "random",
    "reset",
    "stats",
    "to_jax",
    "trim",
    "uninstall",
    "value_and_grad",
    "vjp",
]
