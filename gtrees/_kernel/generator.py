"""Takes a jaxpr through the four stages, unless the cost model prefers a graph."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from .._base.config import config
from .._base.types import Device, Jaxpr, Leaf
from .._compile import Target, costs, store
from .._compile.keys import key_of_jaxpr
from . import choice, kept, launch, region, schedule, source
from .graph import Region, Unsupported
from .schedule.steps import Loop


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel, which is loaded on its device before a program that calls it runs."""

    source: source.Source
    key: int
    shapes: Sequence[tuple[int, ...]]
    summary: str

    def __call__(self, arrays: Sequence[Leaf]) -> tuple[list[Leaf], Leaf | None]:
        """Traces it. Returns its results, and a flag that a check has failed if it has any."""
        inputs = [arrays[each] if isinstance(each, int) else each for each in self.source.inputs]
        outputs = launch.call(self.key, inputs, self.source.outputs, self.source.has_flag)
        results = [each.reshape(shape) for each, shape in zip(outputs, self.shapes, strict=False)]
        return results, outputs[-1] if self.source.has_flag else None


@dataclasses.dataclass(eq=False)
class _Verdict:
    """The store's entry for a jaxpr."""

    kernel: Kernel | None = None
    reason: str = ""
    is_in_loop: bool = False


# A subgraph may be rewritten more than once, and may hold the same loop many times.
_recent: collections.deque[_Verdict] = collections.deque(maxlen=32)


def start(device: Device) -> str | None:
    """Returns why the device can have no kernels, if it cannot. Call it outside any trace."""
    try:
        launch.card_of(device)
    except Unsupported as refusal:
        return str(refusal)
    return None


def kernel_for(jaxpr: Jaxpr, target: Target, may_narrow: bool) -> Kernel:
    """Raises `Unsupported`. With `may_narrow` the caller can try less work around the loop."""
    jaxpr = region.marked(jaxpr)

    def judge() -> _Verdict:
        try:
            with _refusing_on_errors():
                verdict = _Verdict(_generate(jaxpr, target.name, target.device, may_narrow))
        except Unsupported as refusal:
            verdict = _Verdict(None, str(refusal), refusal.is_in_loop)
        _recent.append(verdict)
        return verdict

    verdict = store.get((key_of_jaxpr(jaxpr), target, may_narrow, config.kernels), judge)
    if (kernel := verdict.kernel) is None:
        raise Unsupported(verdict.reason, verdict.is_in_loop)
    try:
        with _refusing_on_errors():
            launch.load(kernel.source, target.device)
    except Unsupported as refusal:
        verdict.reason, verdict.is_in_loop, verdict.kernel = str(refusal), refusal.is_in_loop, None
        raise
    return kernel


@contextlib.contextmanager
def _refusing_on_errors() -> Iterator[None]:
    """The loop can still run as it would without kernels."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"generating it failed: {error!r:.400}", True) from error


def _generate(jaxpr: Jaxpr, title: str, device: Device, may_narrow: bool) -> Kernel:
    card = launch.card_of(device)
    options = card, may_narrow, config.kernels

    def write() -> tuple[source.Source, str]:
        chosen = _schedule(region.read(module), card, may_narrow)
        return source.render(chosen, title), _summary(chosen)

    with kept.refusal(jaxpr, options):
        module = region.lowered(jaxpr)
        text, summary = kept.made_of(module, (*options, title), write)
    shapes = [each.shape for each in jaxpr.out_avals]
    return Kernel(text, launch.key_of(text, device), shapes, summary)


def _schedule(whole: Region, card: schedule.Card, may_narrow: bool) -> schedule.Schedule:
    chosen, seconds = choice.choose(whole, card, may_narrow)
    in_graph = schedule.in_graph(whole)
    if config.kernels != "always" and not costs.is_worth_a_kernel(seconds, in_graph):
        loops = chosen._replace(steps=[each for each in chosen.steps if isinstance(each, Loop)])
        is_in_loop = not costs.is_worth_a_kernel(schedule.in_kernel(loops, card), in_graph)
        raise Unsupported("the cost model expects no gain", is_in_loop)
    return chosen


def _summary(chosen: schedule.Schedule) -> str:
    members, lanes = chosen.region.members, chosen.team.lanes
    threads = f"{lanes} threads" if lanes > 1 else "1 thread"
    if members > 1:
        threads = f"{members:,} members of {threads}, each"
    return (
        f"{threads} with {chosen.shared_bytes:,} bytes of shared memory "
        f"and {chosen.scratch_bytes:,} of scratch"
    )
