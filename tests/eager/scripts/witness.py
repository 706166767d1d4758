"""Notes on the side how often gtrees launched, to show that a script's part has tested it."""

import contextlib
import json
import os
import sys

HOT = 250
"""A line that has run this often is a launch."""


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
