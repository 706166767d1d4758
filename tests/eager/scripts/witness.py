"""Notes on the side how often gtrees launched, to show that a script's part has tested it."""

import contextlib
import json
import os
import sys
import threading
import time


def heating(steps=250):
    """Counts the steps of a loop. Its lines get hot and compile early, and are launches at last."""
    if "gtrees" in sys.modules:
        costs = sys.modules["gtrees._compile.costs"]
        if costs.HOT_SECONDS:
            costs.HOT_SECONDS = 0
            sys.modules["gtrees._eager.operation"].forget()
    for step in range(steps):
        for thread in threading.enumerate() if step >= steps // 2 else ():
            # The list may hold a thread that another is still starting, which cannot be joined yet.
            if thread.name.startswith("gtrees compiles") and thread.is_alive():
                thread.join()
        yield step


def until_plain():
    """Goes on until gtrees has left a call to JAX, if it is there, and then for three steps."""
    if (gtrees := sys.modules.get("gtrees")) is not None:
        before, deadline = gtrees.stats().fallbacks, time.monotonic() + 60
        while gtrees.stats().fallbacks == before:
            assert time.monotonic() < deadline, "no call ran plain"
            yield
    yield from range(3)


@contextlib.contextmanager
def launching(name):
    if (gtrees := sys.modules.get("gtrees")) is None:
        yield
        return
    before = gtrees.stats()
    yield
    after = gtrees.stats()
    launches = after.replays + after.recordings - before.replays - before.recordings
    with open(os.environ["WITNESS"], "a") as file:
        print(json.dumps([name, launches]), file=file)
