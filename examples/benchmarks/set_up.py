"""Times a whole run that is nothing but set-up: a deep Flax model's `init` and one eager pass.

gtrees loses there, as the operations get hot just before the run ends.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from unchanged import GTREES, JAX, Program

ROUNDS = 9
PROGRAM = """
import flax.linen as nn, jax, numpy as np

class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(40):
            x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(num_heads=2)(x))
            wide = nn.gelu(nn.Dense(96)(x))
            x = nn.LayerNorm()(x + nn.Dense(24)(wide))
        return x

x = np.random.default_rng(0).normal(size=(3, 10, 24)).astype(np.float32)
print(float(Encoder().apply(Encoder().init(jax.random.key(1), x), x)[0, 0, 0]))
"""


def one_round() -> list[float]:
    """Returns the seconds under `python`, and then those of gtrees' first and second runs."""
    seconds, results = [], []
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "encoder.py")
        script.write_text(PROGRAM)
        program = Program(script, argparse.Namespace(steps=None, jobs=1, timeout=180), Path(folder))
        for runner in (JAX, GTREES, GTREES):
            began = time.perf_counter()
            output, _ = program.start(runner, GTREES_CACHE_DIR=str(Path(folder, "cache")))
            seconds.append(time.perf_counter() - began)
            results.append(float(output))
    if max(results) - min(results) > 1e-2:
        sys.exit(f"The results differ: {results}")
    return seconds


def main() -> None:
    rounds = [one_round() for _ in range(ROUNDS)]
    theirs, first, second = map(statistics.median, zip(*rounds, strict=True))
    print(f"JAX {theirs:.1f} s, first run {theirs / first:.2f}x, second run {theirs / second:.2f}x")


if __name__ == "__main__":
    main()
