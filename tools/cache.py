"""Manage the cache of compiled kernels.

`clear` deletes the entries that Braze wrote, and nothing else. BRAZE_CACHE_DIR says where they are.
"""

import argparse
import re
from pathlib import Path

from braze.runtime.cache import SUFFIX, Cache, default_folder

# A digest, or what a process that was killed while writing left behind.
_ENTRY = re.compile(rf"([0-9a-f]{{64}}|tmp\w+\.partial){re.escape(SUFFIX)}")


def entries() -> dict[Path, int]:
    """Each entry and its size in bytes."""
    paths = Cache(default_folder()).folder.glob("*")
    return {path: path.stat().st_size for path in paths if _ENTRY.fullmatch(path.name) and path.is_file()}


def summary(sizes: dict[Path, int]) -> str:
    return f"{len(sizes)} {'entry' if len(sizes) == 1 else 'entries'}, {sum(sizes.values()) / 2**20:.1f} MiB"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["clear"])


def run(args: argparse.Namespace) -> int:
    found = entries()
    for path in found:
        path.unlink(missing_ok=True)
    print(f"deleted {summary(found)}, from {default_folder()}")
    return 0
