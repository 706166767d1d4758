"""What sets one kind of function apart from another, such as a gradient from a `gtrees.jit`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._base.stats import Tally
from .._base.types import Args, Kwargs, Leaf, PyTree
from .._compile import Shelf

Run = Callable[[Args, Kwargs], PyTree]


class Call(NamedTuple):
    """A call that an adapter has been asked about."""

    planner: Any
    run: Run
    """Goes on with it, on arguments that the adapter may have added to."""
    is_ahead: bool = False
    """Whether it comes from `precompile`, in which case nothing may be computed."""


class Adapter:
    """Stands between a call's arguments and the tracers. This one, for `jit`, changes nothing."""

    others_are_static = False
    """Whether a leaf that is no array or number is static, instead of an error."""
    acts_as_jax = False
    """Whether it stands in for JAX: it refuses what `jax.jit` does, and adds no word of its own."""
    is_operation = False
    """Whether it is a hot eager operation. The report counts those together."""
    direct: Callable[..., PyTree] | None = None
    """What to call under a transformation or past a limit. With one, `jax.jit` is never tried."""
    cause: str | None = None
    """Why the plans were last dropped, for `gtrees.explain`."""

    def title(self, fun: Callable[..., Any]) -> str:
        return f"gtrees.jit of {fun!r}"

    def shelf_for(self, fun: Callable[..., Any]) -> Shelf:
        return Shelf.of(fun)

    def for_tracer(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        """Returns what the branch tracer runs in the function's place."""
        return fun

    def for_signature(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Returns the arguments in a form that `jax.jit` takes."""
        return args, kwargs

    def leaf_names(self, names: Sequence[str], args: Args) -> Sequence[str]:
        """Returns what the user calls the leaves of the arguments, given what JAX does."""
        return names

    def stays_on_host(self, leaf: Leaf) -> bool:
        """Whether `bind` must leave a number or a NumPy array as what it is."""
        return False

    def intercept(self, call: Call, args: Args, kwargs: Kwargs) -> PyTree:
        """Takes over a call of which the planner's watch says that it is due."""
        return call.run(args, kwargs)

    def grow(
        self,
        call: Call,
        grow: Callable[[Tally, Args, Kwargs], PyTree],
        args: Args,
        kwargs: Kwargs,
        tally: Tally,
    ) -> PyTree:
        """Wraps `grow`, which finishes a call that has taken a new path."""
        return grow(tally, args, kwargs)

    def forget(self, planner: Any, is_for_good: bool) -> None:
        """Drops the plans. `is_for_good` says that the user has asked for a fresh start."""
        planner.drop_plans()

    def recreate(self) -> tuple[Callable[..., Any], Args] | None:
        """Returns the public call that a pickle should make, unless that is `gtrees.jit`."""
        return None
