"""What a pass is."""

from dataclasses import dataclass
from typing import ClassVar

from braze.dialects.graph import Module


@dataclass(frozen=True)
class Pass:
    """A rewrite of a module, in place. `name` is its `opt-tool` flag, and its fields are the flag's options."""

    name: ClassVar[str]

    def run(self, module: Module) -> None:
        raise NotImplementedError
