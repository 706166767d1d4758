"""Lays the report out, as text and as a picture."""

import dataclasses
import linecache
import textwrap
from collections.abc import Iterator

from ..._base.text import printable, quoted_for_dot
from . import causes, unrouted
from .causes import Cause
from .functions import EAGER, MANY_COMPILES, Label, Row, census
from .lines import Amount, ledger
from .places import Place

_WIDTH = 100
_MAX_LINES = 12
_MAX_MINOR_LINES = 6
_MAX_FUNCTIONS = 20
_MAX_NAMES = 3
_MAX_CHARACTERS = 400
# A line with fewer calls is most likely set-up.
_MANY_CALLS = 50
_MINOR_CAUSES = {
    causes.COLD: "not hot yet",
    causes.CHANGING: "most calls differ",
    causes.NOT_INSTALLED: "not installed",
    causes.OUTSIDE_JIT: "outside jax.jit",
}


@dataclasses.dataclass
class Finding:
    """All that one line leaves to JAX for one cause."""

    place: Place
    cause: Cause
    amount: Amount = dataclasses.field(default_factory=Amount)
    names: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """What JAX was asked for, by each library function or by the line itself, which is ""."""

    @property
    def is_minor(self) -> bool:
        amount = self.amount
        is_rare = max(amount.calls, amount.conversions) < _MANY_CALLS
        # The later calls of these cannot be seen, so they may well be many.
        is_hidden = self.cause in (causes.EARLY_JIT, causes.AHEAD_OF_TIME)
        is_recompiling = self.cause is not causes.CHANGING and _keeps_compiling(amount)
        return is_rare and not is_hidden and not is_recompiling

    def facts(self) -> str:
        amount = self.amount
        parts = [_duration(amount.seconds)] if amount.seconds else []
        if amount.calls:
            parts.append(_estimate(amount.calls, "call", amount))
        if amount.compiles:
            took = "" if amount.seconds else f" in {_duration(amount.compile_seconds)}"
            parts.append(_count(amount.compiles, "compile") + took)
        if amount.conversions:
            parts.append(f"{_estimate(amount.conversions, 'array', amount)} converted")
        groups = [
            " in ".join(filter(None, (_some(names, ", "), through)))
            for through, names in self.names.items()
        ]
        return f"{_some(groups, '; ')}: {', '.join(parts)}".removeprefix(": ")


class Summary:
    """`str()` gives the report on the whole process, and `to_dot()` the picture."""

    def __init__(self) -> None:
        rows = census.rows()
        self._eager = rows.pop(EAGER, Row())
        self._functions = sorted(rows.items(), key=lambda item: _badness(item[1]), reverse=True)
        self._findings = _findings()
        self._warm_up = dataclasses.replace(ledger.warm_up)
        self._is_timed, self._limits = ledger.is_timing, " ".join(_limits())

    def __str__(self) -> str:
        major = [each for each in self._findings if not each.is_minor]
        minor = [each for each in self._findings if each.is_minor]
        sections = [
            self._headline(),
            _major_lines(major),
            self._function_table(),
            _minor_lines(minor),
            _wrapped(self._limits),
        ]
        return "\n\n".join(filter(None, ("\n".join(map(printable, each)) for each in sections)))

    __repr__ = __str__

    def to_dot(self) -> str:
        """The functions and the lines in Graphviz's language. What goes to JAX is dashed."""
        nodes = [
            (
                [_title(label), _count(row.calls, "call"), *(each.why for each in row.causes())],
                bool(row.fallbacks),
            )
            for label, row in self._functions[:_MAX_FUNCTIONS]
        ]
        ranked = sorted(self._findings, key=lambda each: each.is_minor)
        nodes += [
            ([_heading(each.place), each.facts(), each.cause.why], True)
            for each in ranked[: _MAX_LINES + _MAX_MINOR_LINES]
        ]
        title = quoted_for_dot("\n".join(self._headline()))
        text = ["digraph gtrees {", "  rankdir=LR;", "  node [shape=box];", f"  p [label={title}];"]
        for number, (parts, is_jaxs) in enumerate(nodes):
            label = quoted_for_dot("\n".join(line for each in parts for line in _wrapped(each)))
            style = "dashed" if is_jaxs else "solid"
            text += [f"  n{number} [label={label}, style={style}];", f"  p -> n{number};"]
        return "\n".join([*text, "}"])

    def _headline(self) -> list[str]:
        calls = sum(row.calls for _, row in self._functions)
        own = sum(max(row.calls - row.fallbacks, 0) for _, row in self._functions)
        operations = _count(self._eager.calls - self._eager.fallbacks, "eager operation")
        text = (
            f"gtrees ran {own:,} of {_count(calls, 'call')} of jitted functions, and {operations}"
        )
        text += f" in {_duration(self._eager.seconds)}." if self._eager.seconds else "."
        if (warm_up := self._warm_up).calls:
            took = f", in {_duration(warm_up.seconds)}" if warm_up.seconds else ""
            others = _estimate(warm_up.calls, "other", warm_up)
            text += f" JAX ran {others} before they got hot{took}."
        if self._eager.fallbacks and not self._is_timed:
            text += f" It left {self._eager.fallbacks:,} hot ones to JAX: {self._eager.reason}."
        return _wrapped(text)

    def _function_table(self) -> Iterator[str]:
        if not self._functions:
            return
        times = ("running", "compiling") if self._is_timed else ()
        yield "Functions, worst first"
        yield _cells("calls", "in JAX", "compiles", *times) + "  name, and first call"
        for label, row in self._functions[:_MAX_FUNCTIONS]:
            counts = (f"{each:,}" for each in (row.calls, row.fallbacks, row.compiles))
            seconds = map(_duration, (row.seconds, row.compile_seconds) if times else ())
            yield f"{_cells(*counts, *seconds)}  {_title(label)}"
            for cause in row.causes():
                yield from _advice(cause)
        if (more := len(self._functions) - _MAX_FUNCTIONS) > 0:
            yield f"    and {more:,} more"


def start_timing() -> None:
    """Times everything from now on, for `--report`."""
    ledger.start_afresh(is_timing=True)
    unrouted.watch_transformations(True)


def _findings() -> list[Finding]:
    """Returns them worst first."""
    entries = sorted(ledger.entries.copy().items(), key=lambda item: -item[1].weight)
    # A jit converts its arguments before any of its Python runs, so that cause is less exact.
    unrouted_causes = (causes.EARLY_JIT, causes.UNROUTED)
    exact = {key.place: key.cause for key, _ in entries[::-1] if key.cause in unrouted_causes}
    found: dict[tuple[Place, Cause], Finding] = {}
    for key, amount in entries:
        cause = exact.get(key.place, key.cause) if key.cause is causes.CONVERTS else key.cause
        finding = found.setdefault((key.place, cause), Finding(key.place, cause))
        finding.amount.add(amount)
        finding.names.setdefault(key.through, []).append(key.name)
    for finding in found.values():
        finding.cause = _refined(finding.cause, finding.amount)
    return sorted(
        found.values(), key=lambda each: (each.cause.remedy == causes.NOTHING, -each.amount.weight)
    )


def _refined(cause: Cause, amount: Amount) -> Cause:
    refinements = {causes.COLD: causes.CHANGING, causes.OUTSIDE_JIT: causes.RECOMPILES}
    return refinements.get(cause, cause) if _keeps_compiling(amount) else cause


def _keeps_compiling(amount: Amount) -> bool:
    """One call may compile many primitives, so compiles are the guide only if calls are unknown."""
    if amount.calls >= MANY_COMPILES:
        return 2 * amount.novel_calls > amount.calls
    is_mostly_again = 2 * amount.recompiles > amount.compiles >= MANY_COMPILES
    return is_mostly_again and not amount.calls


def _badness(row: Row) -> tuple[bool, float, int, int]:
    can_be_mended = any(each.remedy != causes.NOTHING for each in row.causes())
    return can_be_mended, row.seconds + row.compile_seconds, row.fallbacks, row.calls


def _major_lines(findings: list[Finding]) -> Iterator[str]:
    if not findings:
        yield "No line was seen to go to JAX often."
        return
    yield "Lines that still go to JAX, worst first"
    first_with: dict[Cause, int] = {}
    for number, finding in enumerate(findings[:_MAX_LINES], 1):
        yield _shortened(f"{number:2}. {_heading(finding.place)}", 2 * _WIDTH)
        yield from _wrapped(finding.facts(), "    ")
        if (first := first_with.setdefault(finding.cause, number)) == number:
            yield from _advice(finding.cause)
        else:
            yield f"    Cause and remedy: as for {first}."
    yield from _rest(findings[_MAX_LINES:])


def _minor_lines(findings: list[Finding]) -> Iterator[str]:
    if findings:
        yield "Lines that were seen only a few times. If one is in a loop, move it into a jax.jit."
    for finding in findings[:_MAX_MINOR_LINES]:
        label = _MINOR_CAUSES.get(finding.cause, "not routed")
        yield _shortened(f"    {finding.place}  {finding.facts()} ({label})", 2 * _WIDTH)
    yield from _rest(findings[_MAX_MINOR_LINES:])


def _rest(findings: list[Finding]) -> Iterator[str]:
    if findings:
        seconds = sum(each.amount.seconds for each in findings)
        yield f"    and {len(findings):,} more" + (f", {_duration(seconds)} in all" * (seconds > 0))


def _limits() -> Iterator[str]:
    hidden = "JAX's own jitted functions, and others that gtrees does not route,"
    if not unrouted.sees_transformations():
        hidden = "jax.grad, lax.scan and all else that gtrees does not route"
    yield f"Calls of {hidden} are seen only when they compile,"
    yield "or are the first to give JAX one of gtrees' arrays."
    if ledger.is_timing:
        yield "A line's time includes compiling, but no work that the host did not wait for."
    else:
        yield "Run python -m gtrees --report for times and exact counts."
    if ledger.has_dropped:
        yield "There were too many lines, so the cheapest were dropped."


def _advice(cause: Cause) -> Iterator[str]:
    yield from _wrapped(cause.why, "    Cause:  ")
    yield from _wrapped(cause.remedy, "    Remedy: ")


def _heading(place: Place) -> str:
    source = _shortened(linecache.getline(*place).strip(), _WIDTH - 20)
    return f"{place}  {source}".rstrip()


def _title(label: Label) -> str:
    name, place = label
    return _shortened(printable(name), _WIDTH // 2) + (f", {place}" if place else "")


def _some(names: list[str], separator: str) -> str:
    names = list(dict.fromkeys(filter(None, names)))
    return separator.join(names[:_MAX_NAMES] + ["..."] * (len(names) > _MAX_NAMES))


def _cells(*cells: str) -> str:
    return "".join(f" {each:>9}" for each in cells)


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _estimate(count: int, noun: str, amount: Amount) -> str:
    if amount.guesses > 0:
        count = round(count, 2 - len(str(count)))
    return ("over " if amount.open_ends else "about " * (amount.guesses > 0)) + _count(count, noun)


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{1e3 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _wrapped(text: str, start: str = "") -> list[str]:
    return textwrap.wrap(
        _shortened(text, _MAX_CHARACTERS),
        _WIDTH,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_on_hyphens=False,
    )
