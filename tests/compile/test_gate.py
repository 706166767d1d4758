"""Compiles share the gate, and a capture holds it alone."""

import contextlib
import threading

import pytest

from gtrees._compile.cuda.gate import Gate


class Visitor:
    """A thread that enters the gate in each of these ways, and stays until it is told to leave."""

    def __init__(self, *ways):
        self._inside, self._done = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._visit, args=ways, daemon=True)
        self._thread.start()

    def _visit(self, *ways):
        with contextlib.ExitStack() as stack:
            for way in ways:
                stack.enter_context(way())
            self._inside.set()
            self._done.wait()

    def gets_in(self):
        return self._inside.wait(30)

    def is_kept_out(self):
        return not self._inside.wait(0.1)

    def leave(self):
        self._done.set()
        self._thread.join()


def test_a_capture_waits_for_all_compiles_and_goes_before_later_ones():
    gate = Gate()
    first, second = Visitor(gate.shared), Visitor(gate.shared)
    assert first.gets_in() and second.gets_in()
    capture = Visitor(gate.alone)
    first.leave()
    while not gate._wanting:
        assert capture.is_kept_out()
    later = Visitor(gate.shared)
    assert capture.is_kept_out() and later.is_kept_out()
    second.leave()
    assert capture.gets_in() and later.is_kept_out()
    capture.leave()
    assert later.gets_in()
    later.leave()


def test_captures_take_turns_also_after_an_error():
    gate = Gate()
    with pytest.raises(KeyError), gate.alone():
        other = Visitor(gate.alone)
        assert other.is_kept_out()
        raise KeyError
    assert other.gets_in()
    other.leave()


def test_a_thread_enters_again_in_either_way():
    gate = Gate()
    visitor = Visitor(gate.shared, gate.alone, gate.shared, gate.alone)
    assert visitor.gets_in()
    other = Visitor(gate.shared)
    assert other.is_kept_out()
    visitor.leave()
    assert other.gets_in()
    other.leave()


def test_two_compiles_that_both_need_a_capture_do_not_wait_for_each_other():
    gate, meeting = Gate(), threading.Barrier(2)
    meet = lambda: contextlib.nullcontext(meeting.wait())  # noqa: E731
    visitors = [Visitor(gate.shared, meet, gate.alone) for _ in range(2)]
    while all(each.is_kept_out() for each in visitors):
        assert len(gate._wanting) < 2 or gate._owner is not None
    first, second = sorted(visitors, key=Visitor.is_kept_out)
    assert second.is_kept_out()
    first.leave()
    assert second.gets_in()
    second.leave()
