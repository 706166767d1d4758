"""Keeps the garbage collector out of the imports of large libraries, where it takes a sixth.

Such an import makes 100,000 objects or more and keeps nearly all, so each collection is in vain.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

from . import _imports

# Any other module might run a whole job as it is imported, whose garbage must not pile up.
_LIBRARIES = frozenset({
    "blackjax", "diffrax", "equinox", "flax", "gtrees", "haiku", "jax", "keras", "matplotlib",
    "numpy", "numpyro", "optax", "orbax", "pandas", "scipy", "sklearn", "tensorflow", "torch",
})  # fmt: skip
# A smaller import leaves the collector's counts alone, as one that fails may be tried in a loop.
_MANY_OBJECTS = 5000
# Python 3.12 freezes a few hundred objects itself. A program's own `gc.freeze()` takes thousands.
_FROZEN_BY_PYTHON = 1000


def start() -> None:
    _imports.surround(_context_for)


def program_has_frozen_objects() -> bool:
    return gc.get_freeze_count() >= _FROZEN_BY_PYTHON


def _context_for(name: str) -> contextlib.AbstractContextManager[None]:
    is_library = name.partition(".")[0] in _LIBRARIES
    # Another thread could make garbage meanwhile, or fork.
    may_pause = is_library and gc.isenabled() and threading.active_count() == 1
    return _paused() if may_pause else contextlib.nullcontext()


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    gc.disable()
    yield
    if gc.get_count()[0] > _MANY_OBJECTS and not program_has_frozen_objects():
        # This pair moves all objects to the oldest generation without looking at them.
        gc.freeze()
        gc.unfreeze()
    gc.enable()
