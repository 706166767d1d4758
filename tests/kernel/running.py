"""Makes a function one kernel with a team of the test's choice, and compares it with `jax.jit`.

On a GPU the kernel really runs. Elsewhere the same source runs on CPU threads.
"""

import emulator
import jax
import jax.numpy as jnp
import numpy as np

from gtrees._kernel import choice, launch, region, schedule, source
from gtrees._kernel.schedule import Card, Team

H100 = Card(architecture=90, processors=132, shared_bytes=232_448)
ALONE, WARP, BLOCK = Team(1, 64), Team(32, 4), Team(64, 4)
TEAMS = (ALONE, WARP, BLOCK)
ON_GPU = jax.default_backend() == "gpu"


def flat(function):
    """Returns a function that gives a list of arrays, and shares no trace with another."""
    return lambda *leaves: jax.tree.leaves(function(*leaves))


def region_of(function, *leaves):
    jaxpr = region.marked(jax.jit(flat(function)).trace(*leaves).jaxpr)
    return region.read(region.lowered(jaxpr))


def most_split(whole):
    axes = [each for each in region.batch_axes(whole.body) if not each.is_pinned_outside]
    return list(choice.splits(whole, axes))[-1]


def source_of(part, team, card=H100):
    card = launch.card_of(jax.devices()[0]) if ON_GPU and card is H100 else card
    return source.render(schedule.schedule(region.unrolled(part), team, card), "test")


def run(kernel, leaves, sanitizer=None):
    """Returns all of the kernel's outputs."""
    if not ON_GPU:
        return emulator.run(kernel, leaves, sanitizer)
    key = launch.key_of(kernel, jax.devices()[0])
    launch.load(kernel, jax.devices()[0])
    inputs = [leaves[each] if isinstance(each, int) else each for each in kernel.inputs]
    call = jax.jit(lambda *x: launch.call(key, x, kernel.outputs, kernel.has_flag))
    return jax.device_get(call(*inputs))


def expected(function, *leaves):
    """Products have full precision in a kernel, which a GPU's own have only on request."""
    with jax.default_matmul_precision("highest"):
        return jax.device_get(jax.jit(flat(function))(*leaves))


def assert_equal(outputs, wanted, tolerance=1e-5):
    """Floats must have their NaNs and infinities in the same places. All else must be equal."""
    for number, (got, want) in enumerate(zip(outputs[: len(wanted)], wanted, strict=True)):
        assert got.dtype == want.dtype
        got, message = got.reshape(want.shape), f"output {number}"
        if jnp.issubdtype(want.dtype, jnp.floating):
            got, want = got.astype(np.float64), want.astype(np.float64)
            np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=message)
        else:
            np.testing.assert_array_equal(got, want, err_msg=message)


def check(function, *leaves, teams=TEAMS, batch=None, tolerance=1e-5, sanitizer=None):
    """With a `batch`, the region must split into just those axes. Returns the sources."""
    part, wanted = region_of(function, *leaves), expected(function, *leaves)
    if batch is not None:
        part = most_split(part)
        assert part.batch == batch
    sources = [source_of(part, team) for team in teams]
    for kernel in sources:
        outputs = run(kernel, leaves, sanitizer)
        assert_equal(outputs, wanted, tolerance)
        assert not (kernel.has_flag and outputs[-1])
    return sources
