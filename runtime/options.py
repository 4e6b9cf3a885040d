"""The options of a compile, and their defaults from the environment."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from braze.dialects.target import Target

# What each `mode=` of torch.compile stands for.
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"replay": True},
    "max-autotune": {"replay": True, "autotune": True},
    "max-autotune-no-cudagraphs": {"replay": False, "autotune": True},
}

_WORDS = {"true": True, "false": False, "none": None, "": None}


@dataclass(frozen=True)
class Options:
    simulate: str | None = None
    strict: bool = False
    verify: bool = False
    dump: str | os.PathLike[str] | None = None
    replay: bool | Literal["auto"] = "auto"
    streams: int | Literal["auto"] = "auto"
    rng: Literal["fused", "eager"] = "fused"
    autotune: bool = False
    products: Literal["auto", "fused", "library"] = "auto"
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        for name in ("strict", "verify", "autotune", "batch_invariant"):
            self._expect(name, isinstance(getattr(self, name), bool), "true or false")
        self._expect("simulate", isinstance(self.simulate, str | None), "a GPU architecture such as 'sm_90'")
        self._expect("dump", isinstance(self.dump, str | os.PathLike | None), "the path of a folder")
        self._expect("replay", self.replay == "auto" or isinstance(self.replay, bool), "'auto', true or false")
        counted = type(self.streams) is int and self.streams > 0
        self._expect("streams", counted or self.streams == "auto", "'auto' or a positive integer")
        self._expect("rng", self.rng in ("fused", "eager"), "'fused' or 'eager'")
        self._expect("products", self.products in ("auto", "fused", "library"), "'auto', 'fused' or 'library'")
        if self.simulate is not None:
            Target.named(self.simulate)

    def _expect(self, name: str, holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"Braze option '{name}' must be {what}, not {getattr(self, name)!r}")

    @staticmethod
    def resolve(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
        """`BRAZE_OPTIONS`, overridden by the mode, overridden by `options`."""
        if mode is not None and mode not in MODES:
            raise ValueError(f"unknown mode '{mode}': Braze knows {', '.join(MODES)}")
        chosen = {**_parse(os.environ.get("BRAZE_OPTIONS", "")), **MODES[mode or "default"], **(options or {})}
        known = [field.name for field in dataclasses.fields(Options)]
        for name in chosen:
            if name not in known:
                raise ValueError(f"unknown Braze option '{name}': the options are {', '.join(known)}")
        return Options(**chosen)


def _parse(text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for item in filter(str.strip, text.split(",")):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise ValueError(f"BRAZE_OPTIONS must look like 'simulate=sm_90,strict=true', and has '{item}'")
        if name == "streams" and value.isdecimal():
            options[name] = int(value)
        elif name != "dump" and value in ("0", "1"):
            options[name] = value == "1"
        else:
            options[name] = _WORDS.get(value.lower(), value)
    return options
