"""Refuses a release of torch or Triton that is too old, before a missing name can raise a puzzling error."""

import re

OLDEST = {"torch": (2, 11), "triton": (3, 6)}


def require(package: str, version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST[package]:
        oldest = ".".join(map(str, OLDEST[package]))
        remedy = f"pip install --upgrade '{package}>={oldest}'"
        raise ImportError(f"Braze needs {package} {oldest} or later, and this is {version}: {remedy}")
