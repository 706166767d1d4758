"""The words for why work goes to JAX, and for what the user can do about it."""

from typing import NamedTuple

from ..._compile import costs
from ..history import Change


class Cause(NamedTuple):
    """Why some work goes to JAX, and the remedy. Both are whole sentences."""

    why: str
    remedy: str
    is_of_shapes: bool = False
    """Whether shapes keep changing, which the report warns of."""


# A few shapes are usual, such as those of a last batch and of evaluation.
MANY_COMPILES = 5

INTO_JIT = "Move the line into a jitted function."
_INTO_ITS_USER = "Move it into the jitted function that uses its result."
NOTHING = "None is needed."
_A_JIT = "jax.jit, nnx.jit or eqx.filter_jit, once, outside the loop"
_FEW_SHAPES = "pad arrays to a few sizes, as gtrees.pad_to_bucket does"
_HOT_MARKS = ", or ".join(f"{n} calls have cost {s * 1e3:.0f} ms" for n, s in costs.hot_marks())

COLD = Cause(
    f"Not hot yet: gtrees takes an operation over once at least {_HOT_MARKS}, with the same shapes "
    "and not counting compiles. It does so sooner if the last run did.",
    "None is needed in a longer run. Or move the line into a jitted function.",
)
HOT = Cause(
    "gtrees runs these eager operations, but one call at a time. The Python around them takes "
    "more time, which is in the rest.",
    "Move the line into the jitted step, or jit the function that it is in.",
)
FIRST_CALLS = Cause(
    "Its time went to first calls, for which each operation is compiled.",
    "With the disk cache, a second run only loads. Or use NumPy, which compiles nothing.",
)
CHANGING = Cause(
    "A shape or a static value keeps changing, as with a boolean mask or a growing list. So JAX "
    "compiles or loads the same operation again and again.",
    f"None is needed in set-up code. In a loop, use NumPy, or {_FEW_SHAPES}.",
    is_of_shapes=True,
)
VARYING = Cause(
    "Most calls have new shapes or static values, so none gets hot. Few of them compile.",
    "In a loop, use NumPy, or pass what changes to a jitted function as an array.",
)
RAISED = Cause("gtrees' version raised an error, so JAX ran the call again.", INTO_JIT)
SETTING = Cause(
    "A transfer guard, a mesh of several devices or a debugging setting such as jax_debug_nans is "
    "in force.",
    "Run the line outside that setting.",
)
NOT_INSTALLED = Cause(
    "gtrees is not installed, so JAX runs this, and must first convert any of gtrees' arrays.",
    "Call gtrees.install() first, or run the script with python -m gtrees.",
)
EARLY_JIT = Cause(
    "This jit is JAX's own: it was made before gtrees.install(), or not through jax.jit.",
    "Make it with jax.jit, after gtrees.install() or under python -m gtrees.",
)
OUTSIDE_JIT = Cause(
    "JAX traces it on every call, as it is outside any jitted function. It ran too few times for "
    "gtrees to take it over, or ran under a mesh, or is not one that gtrees takes over.",
    f"None is needed in set-up code. In a loop, wrap it in {_A_JIT}.",
)
RECOMPILES = Cause(
    "It runs outside jax.jit and compiles again and again, for new functions or new shapes.",
    f"Wrap it in {_A_JIT}. If shapes change, {_FEW_SHAPES}.",
)
UNROUTED = Cause(
    "gtrees does not route this function, or its name was imported before gtrees.install().",
    INTO_JIT,
)
AHEAD_OF_TIME = Cause(
    "What .lower().compile() returns is JAX's own, and so are its calls.",
    "Call the jitted function itself. Its precompile method compiles ahead of time.",
)
CONVERTS = Cause(
    "It gives gtrees' arrays to JAX: to a function that gtrees does not route, or to a jax.jit "
    "that was made before gtrees.install().",
    "Move the line into a function that is jitted after gtrees.install().",
)

_JIT_AROUND = "Jit the functions and lines around it too, so that arrays stay with gtrees."
# A function's reason for running plain is free text. The first phrase found in it has the remedy.
_REMEDIES = {
    "is as fast": NOTHING,
    "had to wait for each launch": NOTHING,
    "calls back into Python": "Take the callback or print out, and return the value instead.",
    "config.capture": "Set gtrees.config.capture to 'auto'.",
    " is set": "Turn that setting off.",
    "was forked": "Start worker processes with the method 'spawn'.",
    "draws from a generator": "Pass a key as an argument.",
    " shard": "None, unless it can run on one device without shardings.",
    " mesh": "None, unless it can run without a mesh.",
    "pass that in": "Pass the array as an argument.",
    "JAX converts": "Convert the argument to the dtype that JAX uses, before the call.",
    "only JAX can read": "Pass arrays of JAX's or NumPy's, or numbers.",
    "converting its": _JIT_AROUND,
    "often enough": f"None is needed in a longer run. Or wrap it in {_A_JIT}.",
}
_OTHER_REMEDY = "If one part of the function is the cause, move it out. Otherwise there is none."
_REMEDIES_OF_CHANGES = {
    Change.SHAPE: "None is needed for a few shapes, such as that of a last batch.",
    Change.STATIC: "If it is a number that keeps changing, pass it as an ordinary argument.",
    Change.DTYPE: "Give the argument the same dtype in every call.",
    Change.WEAK_TYPE: "Give weak values a dtype before the first call, as x.astype(x.dtype) does.",
    Change.PLACEMENT: "Place the first call's arguments like the later ones, with jax.device_put.",
    Change.PATH: "None is needed for a few paths. jnp.where or lax.cond would join them.",
    Change.OTHER: "If that was not meant, keep it the same from the first call on.",
}


def of_plain(reason: str) -> Cause:
    """Takes the reason why an eager operation runs plain. Each call then pays for JAX's Python."""
    why, remedy, _ = of_plain_function(reason)
    if remedy in (NOTHING, _OTHER_REMEDY, _JIT_AROUND):
        remedy = f"{_INTO_ITS_USER} If it only picks a batch, keep the data in NumPy."
    return Cause(why, remedy)


def of_plain_function(reason: str) -> Cause:
    return Cause(f"gtrees leaves it to JAX: {reason}.", _remedy_for(reason))


def of_parts(why: str) -> Cause:
    return Cause(f"One call took several compiles: {why}.", _remedy_for(why, NOTHING))


def of_recompiles(change: Change, count: int, latest: str) -> Cause:
    how_often = "again, as" if count == 1 else f"again {count:,} times. The last time,"
    why = f"It compiled {how_often} {latest}."
    if change is Change.SHAPE and count + 1 >= MANY_COMPILES:
        return Cause(why, f"Unless you mean these shapes, {_FEW_SHAPES}.", is_of_shapes=True)
    return Cause(why, _REMEDIES_OF_CHANGES[change])


def of_remade(count: int) -> Cause:
    return Cause(
        f"It stands for {count:,} functions. Each was traced, and compiled unless like another.",
        "If they are made in a loop, jit one outside it, and pass what changes as an argument.",
    )


def _remedy_for(reason: str, otherwise: str = _OTHER_REMEDY) -> str:
    return next((remedy for phrase, remedy in _REMEDIES.items() if phrase in reason), otherwise)
