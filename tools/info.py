"""Print versions, devices and the cache."""

import argparse
import os
import platform
import re
from importlib import metadata

from braze.tools import cache

DISTRIBUTION = "torch-braze"


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> dict[str, str]:
    import torch

    devices = {"cpu": f"{platform.machine()}, {os.cpu_count()} cores"}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 2**30:.0f} GiB"
        devices[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}, CUDA {torch.version.cuda}"
    return devices if torch.cuda.device_count() else devices | {"cuda": "no GPU found"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    needed = [re.split(r"[^\w.-]", line)[0] for line in metadata.requires(DISTRIBUTION) or () if "extra ==" not in line]
    facts = {name: _version(name) for name in (DISTRIBUTION, *needed)}
    facts |= {"python": platform.python_version(), **_devices()}
    facts["options"] = os.environ.get("BRAZE_OPTIONS") or "the defaults"
    store = cache.chosen()
    facts["cache"] = f"{store.root}: {cache.summary(store.entries().values())} of at most {store.limit >> 20} MiB"
    for name, fact in facts.items():
        print(f"{name:15}{fact}")
    return 0
