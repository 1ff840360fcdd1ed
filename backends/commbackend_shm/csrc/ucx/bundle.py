"""Copies UCX's libraries out of PyPI's wheel, under names that no other UCX has.

The loader knows a library by its SONAME, and binds a symbol to the first global definition. With
both renamed, this copy neither stands in for a UCX that an MPI loads, nor calls into that one.

Usage: bundle.py SOURCE_FOLDER TARGET_FOLDER PATCHELF NM STRIP
"""

import subprocess
import sys
from pathlib import Path

PREFIX = "commbackend_"
LIBRARIES = ["ucm", "ucs", "uct", "ucp"]


def run(*command: object) -> str:
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE).stdout.decode()


def bundle(source: Path, target: Path, patchelf: str, nm: str, strip: str) -> None:
    target.mkdir(parents=True, exist_ok=True)
    names = {f"lib{name}.so.0": f"lib{PREFIX}{name}.so" for name in LIBRARIES}
    symbols = {
        line.split()[-1]
        for old in names
        for line in run(nm, "--dynamic", "--defined-only", source / old).splitlines()
    }
    symbol_map = target / "symbols.txt"
    symbol_map.write_text("".join(f"{name} {PREFIX}{name}\n" for name in sorted(symbols)))
    needed = [word for pair in names.items() for word in ("--replace-needed", *pair)]
    for old, new in names.items():
        run(strip, "--strip-unneeded", "-o", target / new, source / old)
        run(patchelf, "--rename-dynamic-symbols", symbol_map, target / new)
        run(patchelf, "--set-soname", new, target / new)
        run(patchelf, "--set-rpath", "$ORIGIN", *needed, target / new)
    symbol_map.unlink()


if __name__ == "__main__":
    bundle(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
