"""Runs programs under `python` and under `python -m gtrees`, and compares their times and results.

The programs are those in scripts/, or with --libraries those in libraries/, which need the
`benchmarks` extra. A step is timed over the second half of a run, so that the compiling at its
start is over. A run is the whole process, with caches that are empty at first. On a busy machine,
--repeats takes the least of several times, and --cpu-time gives steadier figures for runs. Each
speed-up is over the first run under `python`.

--again adds three runs: gtrees' second with the same cache, its third with the learning rate
edited, and JAX's second with its own persistent cache. gtrees' second run must give the very
result of its first. Beforehand, runs that are not timed fill JAX's caches side by side.

On a GPU, XLA picks its matrix products anew in each process, and training magnifies their
differences. So results that differ there are compared again with that tuning off. The exit status
is 1 if results still differ, or if a program fails.
"""

import argparse
import contextlib
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
JAX, GTREES = (), ("-m", "gtrees")
UNTUNED = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
# Otherwise the first of several processes would take most of a GPU's memory.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
PRINTED = re.compile(r"^(result|seconds a step|tolerance|rate|platform) (\S+)$", re.MULTILINE)


class Failure(Exception):
    """A process ended with an error, ran out of time, or printed no figures."""


class Run(NamedTuple):
    result: float
    step: float
    whole: float
    printed: dict[str, str]


@dataclass
class Row:
    name: str
    cells: dict[str, str] = field(default_factory=dict)
    speed_ups: dict[str, float] = field(default_factory=dict)
    least: dict[str, tuple[float, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    is_good: bool = True

    def add_speed_up(self, column: str, theirs: float, ours: float) -> None:
        before = self.least.get(column, (theirs, ours))
        theirs, ours = self.least[column] = min(theirs, before[0]), min(ours, before[1])
        self.speed_ups[column] = theirs / ours
        self.cells[column] = f"{theirs / ours:.2f}x"

    def add_fault(self, note: str) -> None:
        self.notes.append(note)
        self.is_good = False


def execute(command: list[str], variables: dict[str, str], limit: float) -> tuple[str, float]:
    """Returns what a process printed and its processor time, which only `wait4` tells apart."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=variables)
        timer = threading.Timer(limit, process.kill)
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        timer.cancel()
        if process.returncode and time.perf_counter() - began >= limit:
            raise Failure(f"it did not end within {limit:g} s")
        if process.returncode:
            errors.seek(0)
            lines = errors.read().strip().splitlines()[-30:]
            print(" ".join(command), *lines, sep="\n", file=sys.stderr)
            raise Failure(f"exit status {process.returncode}. {''.join(lines[-1:])[:120]}")
        output.seek(0)
        return output.read(), usage.ru_utime + usage.ru_stime


class Program:
    def __init__(self, path: Path, options: argparse.Namespace, folder: Path) -> None:
        self.name, self._path, self._options = path.stem, path, options
        self.steps = [] if options.steps is None else [options.steps]
        self.cache_of_jax = {
            "JAX_COMPILATION_CACHE_DIR": str(folder / self.name),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "0",
        }

    def warm_up(self) -> None:
        """Reads its files once, so that no timed run pays for that alone. It may fill a cache."""
        with contextlib.suppress(Failure):  # The timed runs will report it.
            self.start(GTREES, "--help", **SHARING)
            if self._options.again:
                self.start(JAX, *self.steps, **self.cache_of_jax, **SHARING)

    def run(self, runner: tuple[str, ...], *arguments: object, **variables: str) -> Run:
        began = time.perf_counter()
        output, cpu_time = self.start(runner, *arguments, **variables)
        whole = cpu_time if self._options.cpu_time else time.perf_counter() - began
        printed = dict(PRINTED.findall(output))
        if not {"result", "seconds a step"} <= printed.keys():
            raise Failure("it printed no figures")
        return Run(float(printed["result"]), float(printed["seconds a step"]), whole, printed)

    def start(
        self, runner: tuple[str, ...], *arguments: object, **variables: str
    ) -> tuple[str, float]:
        """The process has no cache but an empty one, unless `variables` name another."""
        command = [sys.executable, *runner, str(self._path), *map(str, arguments)]
        inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
        if self._options.jobs > 1:
            inherited = SHARING | inherited
        with tempfile.TemporaryDirectory() as empty:
            variables = inherited | {"GTREES_CACHE_DIR": empty} | variables
            try:
                return execute(command, variables, self._options.timeout)
            except Failure as failure:
                raise Failure(f"under {'gtrees' if runner else 'JAX'}, {failure}") from None


def agree(theirs: Run, ours: Run) -> bool:
    tolerance = float(theirs.printed.get("tolerance", 1e-3))
    return math.isclose(ours.result, theirs.result, rel_tol=tolerance)


def results_of(theirs: Run, ours: Run) -> str:
    return "equal" if ours.result == theirs.result else f"{theirs.result:.8g}, {ours.result:.8g}"


def compare_times(row: Row, theirs: Run, ours: Run) -> None:
    row.add_speed_up("Step", theirs.step, ours.step)
    row.add_speed_up("Run", theirs.whole, ours.whole)
    steps, runs = row.least["Step"], row.least["Run"]
    row.cells["Step, JAX, µs"], row.cells["gtrees, µs"] = (f"{1e6 * each:,.0f}" for each in steps)
    row.cells["Run, JAX, s"], row.cells["gtrees, s"] = (f"{each:.1f}" for each in runs)


def compare_results(row: Row, program: Program, theirs: Run, ours: Run) -> None:
    row.notes.append(results_of(theirs, ours))
    if not agree(theirs, ours) and theirs.printed.get("platform") != "cpu":
        flags = f"{os.environ.get('XLA_FLAGS', '')} {UNTUNED}".strip()
        theirs, ours = (
            program.run(each, *program.steps, XLA_FLAGS=flags) for each in (JAX, GTREES)
        )
        row.notes.append(f"untuned {results_of(theirs, ours)}")
    if not agree(theirs, ours):
        row.add_fault("DIFFERENT")


def run_again(row: Row, program: Program, theirs: Run, ours: Run, cache: str) -> None:
    second = program.run(GTREES, *program.steps, GTREES_CACHE_DIR=cache)
    row.add_speed_up("Second run", theirs.whole, second.whole)
    if second.result != ours.result:
        row.add_fault(f"DIFFERENT in the second run: {second.result:.8g}")
    rate = 0.9 * float(ours.printed["rate"])
    edited = program.run(GTREES, *program.steps, f"--rate={rate}", GTREES_CACHE_DIR=cache)
    row.add_speed_up("Edited", theirs.whole, edited.whole)
    cached = program.run(JAX, *program.steps, **program.cache_of_jax)
    row.add_speed_up("JAX's own cache", theirs.whole, cached.whole)


def measure_once(row: Row, program: Program, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as cache:
        theirs = program.run(JAX, *program.steps)
        ours = program.run(GTREES, *program.steps, GTREES_CACHE_DIR=cache)
        compare_times(row, theirs, ours)
        compare_results(row, program, theirs, ours)
        if options.again:
            run_again(row, program, theirs, ours, cache)
    if options.short:
        row.add_speed_up("Ten steps", program.run(JAX, 10).whole, program.run(GTREES, 10).whole)


def measure(program: Program, options: argparse.Namespace) -> Row:
    row = Row(program.name)
    try:
        for _ in range(options.repeats):
            measure_once(row, program, options)
    except Failure as failure:
        row.add_fault(f"FAILED: {failure}")
    return row


def parse() -> tuple[list[Path], argparse.Namespace]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("programs", nargs="*", help="names without .py; by default all")
    parser.add_argument("--libraries", action="store_true", help="run the programs in libraries/")
    parser.add_argument("--steps", type=int, help="by default 2000, or a library driver's own")
    parser.add_argument("--again", action="store_true", help="also time runs with a filled cache")
    parser.add_argument("--short", action="store_true", help="also time runs of ten steps")
    parser.add_argument("--repeats", type=int, default=1, help="take the least of so many times")
    parser.add_argument("--cpu-time", action="store_true", help="compare whole runs by CPU time")
    parser.add_argument("--jobs", type=int, default=1, help="programs to run side by side")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for each process")
    options = parser.parse_args()
    folder = HERE / ("libraries" if options.libraries else "scripts")
    names = sorted(path.stem for path in folder.glob("[!_]*.py"))
    if unknown := set(options.programs) - set(names):
        parser.error(f"no program is called {unknown.pop()}. Choose from {', '.join(names)}.")
    if options.again and not options.libraries:
        parser.error("--again needs --libraries, whose programs take a learning rate.")
    if min(options.jobs, options.repeats) < 1:
        parser.error("--jobs and --repeats must be at least 1.")
    if options.steps is None and not options.libraries:
        options.steps = 2000
    return [folder / f"{name}.py" for name in options.programs or names], options


def print_line(*cells: str) -> None:
    print("|", " | ".join(cell.replace("|", "/") for cell in cells), "|", flush=True)


def mean_of(column: str, rows: list[Row]) -> str:
    ratios = [row.speed_ups[column] for row in rows if column in row.speed_ups]
    if not ratios:
        return ""
    share = "" if len(ratios) == len(rows) else f" ({len(ratios)} of {len(rows)})"
    return f"**{statistics.geometric_mean(ratios):.2f}x**{share}"


def main() -> None:
    paths, options = parse()
    columns = ["Step, JAX, µs", "gtrees, µs", "Step", "Run, JAX, s", "gtrees, s", "Run"]
    columns += ["Second run", "Edited", "JAX's own cache"] * options.again
    columns += ["Ten steps"] * options.short
    print_line("Program", *columns, "Results")
    print_line("---", *["--:"] * len(columns), "---")
    rows = []
    with tempfile.TemporaryDirectory() as folder, ThreadPool(options.jobs) as pool:
        programs = [Program(path, options, Path(folder)) for path in paths]
        if options.libraries:
            with ThreadPool() as all_cores:
                all_cores.map(Program.warm_up, programs, chunksize=1)
        for row in pool.imap_unordered(lambda program: measure(program, options), programs):
            notes = "; ".join(dict.fromkeys(row.notes))
            print_line(row.name, *(row.cells.get(c, "") for c in columns), notes)
            rows.append(row)
    print_line("**Geometric mean**", *(mean_of(column, rows) for column in columns), "")
    if bad := [row.name for row in rows if not row.is_good]:
        sys.exit(f"These failed, or their results differ: {', '.join(bad)}.")


if __name__ == "__main__":
    main()
