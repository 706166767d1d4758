"""Runs clang-tidy on all of ops/, given the builds' compile_commands.json.

Nine tenths of its time on a file go to parsing library headers, so it first gets each folder's
files joined into one. Only where that fails does it get them one by one, and that verdict stands:
two files may well define the same private name.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Inside the checkout, so that .clang-tidy applies.
JOINED = ROOT / "build" / "tidy"


def read_flags(databases: list[Path]) -> dict[Path, list[str]]:
    """Returns for each folder the flags of the file in it that needs the most."""
    flags: dict[Path, list[str]] = {}
    for database in databases:
        for entry in json.loads(database.read_text()):
            # Clang cannot read GCC's precompiled header.
            command = re.sub(r" -Winvalid-pch .*| -o .*", "", entry["command"])
            folder = Path(entry["file"]).resolve().parent
            flags[folder] = max(flags.get(folder, []), shlex.split(command)[1:], key=len)
    return flags


def join(files: list[Path]) -> Path:
    """Copies the text, as some checks skip a file that is only included."""
    lines: list[str] = []
    for file in files:
        included = {line for line in lines if line.startswith("#include")}
        lines += [line for line in file.read_text().splitlines() if line not in included]
    joined = JOINED / files[0].relative_to(ROOT)
    joined.parent.mkdir(parents=True, exist_ok=True)
    joined.write_text("\n".join(lines) + "\n")
    return joined


def complaints(file: Path, flags: list[str]) -> str:
    command = ["clang-tidy", "--quiet", file, "--", *flags]
    run = subprocess.run(command, capture_output=True, text=True)
    return f"{run.stdout}{run.stderr}clang-tidy failed on {file}\n" if run.returncode else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", action="store_true", help="join no files")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("databases", nargs="+", type=Path)
    options = parser.parse_args()
    flags = read_flags(options.databases)
    names = subprocess.check_output(["git", "ls-files", "ops/*.cc"], cwd=ROOT, text=True).split()
    sources = sorted((ROOT / name for name in names), key=lambda file: file.parent)
    folders = [list(files) for _, files in groupby(sources, key=lambda file: file.parent)]

    def is_clean(files: list[Path]) -> bool:
        return not options.each and not complaints(join(files), flags[files[0].parent])

    with ThreadPoolExecutor(options.jobs) as pool:
        verdicts = zip(folders, pool.map(is_clean, folders), strict=True)
        rest = [file for files, clean in verdicts if not clean for file in files]
        print(f"{len(sources)} files, of which {len(rest)} are checked one by one", flush=True)
        found = "".join(pool.map(lambda file: complaints(file, flags[file.parent]), rest))
    sys.exit(found or None)


if __name__ == "__main__":
    main()
