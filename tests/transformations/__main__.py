"""Compares many random functions with JAX. Run it as `python tests/transformations`."""

import argparse
import collections
import multiprocessing
import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_gpu_autotune_level=0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_SEEDS_AT_ONCE = 40


def main():
    import trials

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    seeds, totals = range(options.seed, options.seed + options.functions), collections.Counter()
    size = min(_SEEDS_AT_ONCE, -(-len(seeds) // options.processes))
    shares = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    # Each process ends after a few shares, as JAX keeps all that it has compiled.
    with multiprocessing.get_context("spawn").Pool(options.processes, maxtasksperchild=5) as pool:
        for counts in pool.imap_unordered(trials.count, shares):
            totals += counts
            print(*(f"{name}: {count:,}" for name, count in totals.items()), file=sys.stderr)
    print(*(f"{name}: {count:,}" for name, count in sorted(totals.items())), sep="\n")
    sys.exit(bool(totals["mismatches"]))


if __name__ == "__main__":
    main()
