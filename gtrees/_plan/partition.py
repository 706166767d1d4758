"""Finds the program for a subgraph, which both tracers ask for.

Most subgraphs are captured whole, some after a pass has rewritten their control flow. Any other is
*partitioned*: each equation is labelled with its device and with whether it can be captured
(labeller.py), the labelled tasks are grouped into pieces (by_device.py and by_capture.py), and the
pieces become steps (steps.py).
"""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Mapping

import jax

from .. import _compile
from .._base import internals
from .._base.config import config
from .._base.stats import Tally
from .._compile import (
    Program,
    Shelf,
    Subgraph,
    Target,
    Uncapturable,
    costs,
    deferred,
    equations,
    store,
)
from .._compile.subgraph import nbytes
from . import by_capture, by_device, passes
from .attempt import Attempt, Repeat
from .labeller import Labeller
from .pieces import Kind
from .steps import Steps

# On a CPU `jax.jit` costs less than moving arrays out of the pool and back.
_PLATFORMS_THAT_GAIN = ("gpu",)


def program_for(subgraph: Subgraph, shelf: Shelf, tally: Tally, may_cut: bool = True) -> Program:
    """Returns a program that is captured, in pieces or plain, compiling it unless it is stored."""
    make = functools.partial(_make, subgraph, shelf, tally.on(subgraph.target.device), may_cut)
    program = store.get((subgraph.key(), may_cut), functools.partial(deferred.making, make))
    is_new_here = shelf.note_use(program)
    if is_new_here and program.reason is None and subgraph.donated:
        subgraph.warn_of_unusable_donations()
    shelf.executables.update(program.executables())
    return program


def _make(subgraph: Subgraph, shelf: Shelf, tally: Tally, may_cut: bool) -> Program:
    def piece_program(piece: Subgraph, kind: Kind) -> Program:
        program = program_for(piece, shelf, tally, may_cut=kind is Kind.ON_DEVICE)
        if kind is Kind.CAPTURED and program.reason is not None:
            raise Uncapturable(program.reason)
        if kind is Kind.PLAIN:
            # Otherwise the first call to take its branch would compile.
            program.compile_ahead(subgraph.target.committed)
        return program

    if subgraph.placement is not None:
        return _spread(subgraph, piece_program)
    if (reason := subgraph.target.reason) is None:
        try:
            may_rewrite = may_cut and not subgraph.refs and not _is_placed_by_constant(subgraph)
            flat = passes.apply(passes.FOR_ALL if may_rewrite else (), subgraph)
            if may_rewrite and (program := _attempt(flat, shelf, tally)):
                return program
            if may_rewrite and _makes_graphs(subgraph.target):
                flat = passes.apply(passes.FOR_GRAPHS, flat)
            return _capture_or_cut(flat, tally, piece_program if may_cut else None)
        except Uncapturable as refusal:
            reason = str(refusal)
    tally.add("compiles")
    return Program(subgraph, reason=reason)


def _capture_or_cut(
    subgraph: Subgraph, tally: Tally, piece_program: Callable[[Subgraph, Kind], Program] | None
) -> Program:
    """Raises `Uncapturable` with the reason why it cannot be captured whole."""
    try:
        return _compile.capture(subgraph, tally)
    except Uncapturable as refusal:
        if piece_program is None:
            raise
        refused = _compile.refused_on(subgraph.target.device)
        doubtful = _compile.doubtful_on(subgraph.target.device)
        for around in (refused, {**refused, **doubtful}) if doubtful else (refused,):
            with contextlib.suppress(Uncapturable):
                if program := _cut(subgraph, str(refusal), around, piece_program):
                    return program
        raise


def _attempt(subgraph: Subgraph, shelf: Shelf, tally: Tally) -> Program | None:
    """Returns a program that leaves out rare callbacks, if it has any and that is the best way.

    Raises `Uncapturable` if no way would gain.
    """
    target, began = subgraph.target, time.perf_counter()
    if config.strict or not passes.has_rare_callbacks(subgraph):
        return None
    # The attempt must leave its inputs alone, so it cannot update the donated ones in place.
    model, donated = costs.on(target.device), [x.aval for x in subgraph.inputs if x.donated]
    saving = model.saving(len(subgraph.inputs), len(subgraph.outputs))
    if not target.is_forced and model.crossing_byte * sum(map(nbytes, donated)) > saving:
        return None
    # On a CPU an attempt is as slow as its repeat, and nothing says how long such a loop may be.
    may_run_long = subgraph.live.jaxpr.effects and equations.count_open_loops(subgraph.live.jaxpr)
    if may_run_long and not _may_gain_in_pieces(target):
        return None
    # Taking the branches out of a solver takes a fifth as long as tracing it. On a CPU only the
    # dispatch is saved, so a long solve never repays that.
    if not _may_gain_in_pieces(target):
        operations = costs.UNKNOWN_TRIPS * equations.count_operations_in_open_loops(subgraph)
        if not model.is_worth_capturing(operations, saving):
            raise Uncapturable(costs.TOO_MUCH_ARITHMETIC)
    fused = passes.as_kernels(subgraph, takes_checks=True) if _makes_graphs(target) else subgraph
    # A branch with an effect may well be taken. Outside a loop it is cut around, so that no call
    # is repeated. For checks that would only mean more pieces to compile and more waits.
    is_in_a_loop = equations.calls_back_in_a_loop(subgraph) or any(x.checks for x in fused.kernels)
    if _may_gain_in_pieces(target) and subgraph.live.jaxpr.effects and not is_in_a_loop:
        return None
    if (rest := passes.without_rare_callbacks(fused)) is None:
        return None
    if (first := program_for(rest, shelf, tally)).reason is not None:
        return None
    repeat = Repeat(subgraph, f"it {equations.CALLS_BACK}")
    summary = "without the branches that call back into Python"
    program = Program(subgraph, summary, pieces=Attempt(subgraph, first, repeat))
    repeat.whole = weakref.ref(program)
    if not target.is_forced:
        program.weigh_conversions(saving, model.new_input, time.perf_counter() - began)
    return program


def _makes_graphs(target: Target) -> bool:
    return "cond" in _compile.doubtful_on(target.device)


def _may_gain_in_pieces(target: Target) -> bool:
    return target.is_forced or target.device.platform in _PLATFORMS_THAT_GAIN


def _spread(subgraph: Subgraph, piece_program: Callable[[Subgraph, Kind], Program]) -> Program:
    """Returns a program with pieces on several devices."""
    assert subgraph.placement is not None
    labeller = Labeller(subgraph, None)
    varying = labeller.inputs[: len(subgraph.placement.inputs)]
    tasks, results = labeller.tasks()
    wanted = list(zip(results, subgraph.placement.outputs, strict=True))
    body = by_device.group(tasks, wanted, varying, subgraph.target)
    steps = Steps(subgraph, labeller.inputs, body, piece_program)
    where = (
        f"{x.summary or x.description} on {x.subgraph.target.device}" for x, _ in steps.programs
    )
    return Program(subgraph, ", then ".join(where), pieces=steps)


def _cut(
    subgraph: Subgraph,
    reason: str,
    around: Mapping[str, str],
    piece_program: Callable[[Subgraph, Kind], Program],
) -> Program | None:
    """Returns a program that is cut around these primitives, unless plain is better."""
    target, began = subgraph.target, time.perf_counter()
    if not _may_gain_in_pieces(target) or _is_placed_by_constant(subgraph):
        return None
    for opens_loops in (True, False):
        labeller = Labeller(subgraph, around, opens_loops)
        body = labeller.body(*labeller.tasks(), subgraph.jaxpr.out_avals)
        kinds = [piece.kind for piece in body.everywhere()]
        if len(kinds) <= min(by_capture.MAX_PIECES, config.max_executables):
            break
    else:
        return None
    if not labeller.has_met_refusal or set(kinds) <= {Kind.PLAIN}:
        return None
    if config.strict and Kind.PLAIN in kinds:
        return None
    whole, in_pieces, conversions = by_capture.estimate(body, len(subgraph.inputs))
    if not target.is_forced and in_pieces > costs.PIECES_WORTH_IT * whole:
        return None
    steps = Steps(subgraph, labeller.inputs, body, piece_program)
    program = Program(subgraph, f"in pieces, as {reason}", pieces=steps)
    if not target.is_forced:
        # The ledger will be charged for the conversions as they happen.
        saving, new_input = whole - in_pieces + conversions, costs.on(target.device).new_input
        program.weigh_conversions(saving, new_input, time.perf_counter() - began)
    return program


def _is_placed_by_constant(subgraph: Subgraph) -> bool:
    """Such a constant commits all results under `jax.jit`, and would commit one piece's only."""
    jaxpr = subgraph.jaxpr
    if any(internals.is_ref(jax.typeof(each)) for each in jaxpr.consts):
        return True
    return any(getattr(each, "committed", False) for each in internals.hoisted_constants(jaxpr))
