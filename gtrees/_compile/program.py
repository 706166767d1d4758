"""A compiled subgraph. ops/python/plan/program.cc runs it."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import jax

from .. import _ops
from .._base import hooks, internals, log
from .._base.config import config
from .._base.types import Jitted, Leaf
from . import equations
from .check import Checker
from .cuda import fft_plans
from .launcher import Capture
from .outline import Part, Role
from .subgraph import Subgraph, storage_aval

_MAX_NOTES_SHOWN = 12


class Pieces(Protocol):
    """The steps that run a subgraph as several programs."""

    start: _ops.Step
    programs: list[tuple["Program", bool]]
    """Each with whether its results are always committed."""

    def outline(self) -> Iterable[Part]: ...


class Program(_ops.Program):
    """It has a capture, or pieces, or neither and a reason. Any of them can also run plain."""

    def __init__(
        self,
        subgraph: Subgraph,
        summary: str | None = None,
        *,
        capture: Capture | None = None,
        pieces: Pieces | None = None,
        reason: str | None = None,
    ) -> None:
        self.subgraph, self.summary, self.reason = subgraph, summary, reason
        self.capture, self.pieces = capture, pieces
        self.plans: weakref.WeakSet[_ops.Plan] = weakref.WeakSet()
        """The plans that launch it directly."""
        self._jitted: dict[bool, Jitted] = {}
        self._checker = Checker(subgraph) if capture and config.check else None
        donated = (
            [x.leaf for x in subgraph.inputs if x.donated] if pieces and subgraph.donated else []
        )
        super().__init__(
            _ops.Device.of(subgraph.target.device),
            capture.launcher if capture else None,
            pieces.start if pieces else None,
            read=[
                leaf for leaf, is_used in enumerate(subgraph.live.used if pieces else ()) if is_used
            ],
            donated=donated,
            is_checked=self._checker is not None,
        )

    @property
    def description(self) -> str:
        return f"captured: {self.summary}" if self.reason is None else f"plain: {self.reason}"

    def outline(self) -> Part:
        """Describes it with its rewrites and its pieces, for `gtrees.explain`."""
        notes = [each.text for each in self.subgraph.kernels]
        notes += [f"rewritten: {note}" for note in self.subgraph.notes]
        if (hidden := len(notes) - _MAX_NOTES_SHOWN) > 0:
            notes[_MAX_NOTES_SHOWN:] = [f"{hidden} more"]
        parts = [Part(Role.NOTE, note) for note in notes]
        parts += self.capture.parts if self.capture else ()
        parts += self.pieces.outline() if self.pieces else ()
        return Part(Role.CAPTURED if self.reason is None else Role.PLAIN, self.description, parts)

    def kernel_sources(self) -> dict[str, str]:
        """Returns the source of each generated kernel in it, by name."""
        sources = {each.name: each.source for each in self.subgraph.kernels if each.name}
        for program, _ in self.pieces.programs if self.pieces else ():
            sources |= program.kernel_sources()
        return sources

    def executables(self) -> set["Program"]:
        if self.pieces is None:
            return {self}
        return set().union(*(program.executables() for program, _ in self.pieces.programs))

    def compile_ahead(self, committed: bool, leaves: Sequence[Leaf] | None = None) -> None:
        """Compiles what `jax.jit` would leave to the first call, whose inputs are `leaves`."""
        if self.pieces is not None:
            for program, commits in self.pieces.programs:
                program.compile_ahead(committed or commits)
        elif self.capture is None:
            self.compile_plain(committed)
        elif self.capture.compile_ahead is not None:
            self.capture.compile_ahead(leaves or self._stand_ins(committed), committed)

    def compile_plain(self, committed: bool) -> None:
        if self.subgraph.placement is None and self.subgraph.is_storable:
            self._jit(committed).lower(*self._stand_ins(committed)).compile()

    def _stand_ins(self, committed: bool) -> list[Leaf]:
        device = _ops.Device.of(self.subgraph.target.device)
        avals = map(storage_aval, self.subgraph.jaxpr.in_avals)
        return [_ops.array_without_value(aval, device, committed) for aval in avals]

    def _jit(self, committed: bool) -> Jitted:
        if committed not in self._jitted:
            subgraph, target = self.subgraph, self.subgraph.target
            options = {}
            if committed and target.reason is None and not equations.puts_data(subgraph):
                # The argument that is committed may not be among this program's inputs.
                options["out_shardings"] = internals.sharding_on(target.device)
            self._jitted[committed] = internals.jax_jit(
                subgraph.named(functools.partial(subgraph.evaluate)),
                donate_argnums=subgraph.donated,
                compiler_options=dict(target.compiler_options),
                **options,
            )
        return self._jitted[committed]

    # ---- Hooks

    def plain(self, committed: bool) -> Callable[..., Sequence[Leaf]]:
        subgraph = self.subgraph
        if subgraph.placement is not None:
            return subgraph.evaluate  # Only eager JAX can use several devices.
        function = fft_plans.guarded(self._jit(committed), subgraph)
        if subgraph.target.is_off_mesh:
            function = internals.off_mesh(function)
        if equations.needs_x64(subgraph):
            function = jax.enable_x64(True)(function)
        if subgraph.refs:
            function = functools.partial(_call_and_make_refs, function, subgraph.refs)
        # If a callback raises, the call must fail, and no later piece may run.
        return (
            functools.partial(_call_and_wait, function)
            if equations.calls_back(subgraph)
            else function
        )

    def start_check(self, inputs: Sequence[Leaf]) -> Callable[[list[Leaf]], None] | None:
        return self._checker(inputs) if self._checker else None

    def log_recording(self, is_eviction: bool, count: int, seconds: float) -> None:
        log.recorded(self.subgraph.target.name, is_eviction, count, seconds)


_HAS_ITS_HOOKS: type[hooks.ProgramHooks] = Program


def _call_and_wait(function: Callable[..., list[Leaf]], *inputs: Leaf) -> list[Leaf]:
    return jax.block_until_ready(function(*inputs))


def _call_and_make_refs(
    function: Callable[..., list[Leaf]], refs: Sequence[int], *inputs: Leaf
) -> list[Leaf]:
    return [jax.new_ref(x) if index in refs else x for index, x in enumerate(function(*inputs))]
