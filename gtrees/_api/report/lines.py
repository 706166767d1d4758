"""Counts, for each line of the user's, the work that went to JAX or that gtrees ran eagerly."""

import dataclasses
import random
from typing import NamedTuple

from ... import _ops
from .causes import Cause
from .places import Place

_MAX_ENTRIES = 2048
# Finding a line takes microseconds. So past this many events, only a sample of them is looked at,
# which gets thinner until it has about one in 128.
_EVENTS_COUNTED_EXACTLY = 250
_PICKS_PER_WIDENING = 4
_WIDEST_GAP = 256
# It ranks the calls that were not timed against compiles, which always are.
_USUAL_CALL_SECONDS = 20e-6


class Key(NamedTuple):
    """One thing that one line does."""

    place: Place
    through: str
    """The library function that the line called, or ""."""
    name: str
    """What JAX was asked for, or "" if that is not known."""
    cause: Cause


@dataclasses.dataclass
class Amount:
    """How much work there was."""

    calls: int = 0
    novel_calls: int = 0
    """Those that were the first of their kind, or that compiled."""
    seconds: float = 0
    compiles: int = 0
    loads: int = 0
    """Those of the compiles that only loaded from disk."""
    recompiles: int = 0
    """Those of a function that the line had compiled before, or of a kind that had run before."""
    compile_seconds: float = 0
    conversions: int = 0
    guesses: int = 0
    """How many of the calls and conversions were inferred from a sample."""
    open_ends: int = 0
    """How many kinds of call have gone on uncounted."""
    visits: int = 0
    """How often the program was seen to come to it from elsewhere. The ledger counts these."""

    def add(self, other: "Amount", sign: int = 1) -> None:
        self.calls += sign * other.calls
        self.novel_calls += sign * other.novel_calls
        self.seconds += sign * other.seconds
        self.compiles += sign * other.compiles
        self.loads += sign * other.loads
        self.recompiles += sign * other.recompiles
        self.compile_seconds += sign * other.compile_seconds
        self.conversions += sign * other.conversions
        self.guesses += sign * other.guesses
        self.open_ends += sign * other.open_ends
        self.visits = max(self.visits, other.visits)

    @property
    def weight(self) -> float:
        """About how many seconds it took."""
        untimed = self.conversions + (0 if self.seconds else self.calls)
        return max(self.seconds, self.compile_seconds) + untimed * _USUAL_CALL_SECONDS


Notes = dict[Key, Amount]


class Ledger:
    """The records of the process."""

    def __init__(self) -> None:
        self.start_afresh(is_timing=False)

    def start_afresh(self, is_timing: bool) -> None:
        """Forgets all lines. While timing, every event that goes to JAX is looked at."""
        _ops.time_calls(is_timing)
        _ops.tell_of_next_miss()
        self.is_timing = is_timing
        self.entries: Notes = {}
        self.has_dropped = False
        self.warm_up = Amount()
        """The calls that went to JAX before their kind was taken over."""
        self.operations, self.conversions = Sampler(is_timing), Sampler(is_timing)
        self.hot_calls = Sampler(picks_all=False)
        self.leave_line()

    def leave_line(self) -> None:
        """Hears that the program is elsewhere, so that its next line counts as a new visit."""
        self._visit: tuple[Place | None, set[Key]] = (None, set())

    def add(self, key: Key, amount: Amount) -> None:
        if key not in self.entries and len(self.entries) >= _MAX_ENTRIES:
            ranked = sorted(self.entries.copy().items(), key=lambda item: item[1].weight)
            self.entries, self.has_dropped = dict(ranked[_MAX_ENTRIES // 2 :]), True
        (entry := self.entries.setdefault(key, Amount())).add(amount)
        place, seen = self._visit
        if place != key.place:
            self._visit = key.place, (seen := set[Key]())
        entry.visits += key not in seen
        seen.add(key)

    def settle(self, notes: Notes, refusal: Cause | None, is_last_word: bool) -> None:
        """Hears that the kind with these cold calls is hot, and is taken over unless refused.

        With `is_last_word`, its later calls are heard of only while timing.
        """
        while notes:
            key, amount = notes.popitem()
            if (entry := self.entries.get(key)) is not None:
                entry.add(amount, -1)
                if entry.calls <= 0:
                    self.entries.pop(key, None)
            if refusal is not None:
                amount.open_ends = int(is_last_word and not self.is_timing)
                self.add(key._replace(cause=refusal), amount)
            elif entry is not None:
                self.warm_up.add(amount)

    def absorb(self, key: Key) -> None:
        """Hears that another operation, which is hot, does this one's work from now on."""
        self.warm_up.add(self.entries.pop(key, Amount()))


class Sampler:
    """Picks events at random gaps, as a fixed gap could always fall on one line of a loop."""

    def __init__(self, picks_all: bool) -> None:
        self.to_skip, self._picks_all = 0, picks_all
        self._picked, self._gap, self._random = 0, 1, random.Random(0)

    def pick(self) -> int:
        """Returns how many events the current one stands for, and sets `to_skip`."""
        self._picked += 1
        stands_for, self._gap = self._gap, 1
        if self._picked >= _EVENTS_COUNTED_EXACTLY and not self._picks_all:
            widest = (self._picked - _EVENTS_COUNTED_EXACTLY) // _PICKS_PER_WIDENING
            self._gap += int(self._random.random() * min(widest, _WIDEST_GAP))
        self.to_skip = self._gap - 1
        return stands_for


ledger = Ledger()
