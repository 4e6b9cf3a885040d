"""Keeps what the passes made of a program, so that another process need not run them.

IR is stored as pickled plain objects, which load many times faster than MLIR's text is parsed and verified.
"""

import dataclasses
import hashlib
import io
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from braze import dialects, passes, runtime
from braze.dialects.algebra.expr import Atom, Expr
from braze.dialects.mlir import bindings
from braze.runtime.cache.disk import Bundle, Cache, digest

T = TypeVar("T")


def source_digest(*packages: Any) -> str:
    """Of every file in the packages. Take it on import: a later edit does not change the code that runs."""
    folders = [Path(package.__file__).parent for package in packages]
    files = [(folder, path) for folder in folders for path in sorted(folder.rglob("*.py"))]
    return digest([(str(path.relative_to(top)), hashlib.sha256(path.read_bytes()).digest()) for top, path in files])


SOURCE = source_digest(dialects, passes, runtime)
COMPILER = digest(SOURCE, bindings.build(), sys.version)


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        # An expression holds its hash, which differs between processes.
        if type(item) is Expr:
            return Expr, (item.terms,)
        return (Atom, (item.op, item.a, item.b)) if type(item) is Atom else NotImplemented


def dumps(item: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(item)
    return file.getvalue()


@dataclasses.dataclass(frozen=True)
class Memo:
    """Results that depend only on the compiler, on `subject` and on their own names.

    They are kept in the cache and in the bundle, where there is one. With `afresh`, each is made again all the same.
    """

    cache: Cache | None = None
    subject: object = None
    bundle: Bundle | None = None
    afresh: bool = False

    def _stored(self, key: str) -> bytes | None:
        if self.afresh:
            return None
        return (self.bundle or {}).get(key) or (self.cache.get(key) if self.cache else None)

    def recall(self, name: object, make: Callable[[], T]) -> tuple[T, "Memo"]:
        """The result, and a memo for what is made from it in turn."""
        if self.cache is None and self.bundle is None:
            return make(), self
        key = digest("memo", COMPILER, self.subject, name)
        if (stored := self._stored(key)) is None:
            stored = dumps(result := make())
            if self.cache:
                self.cache.put(key, stored)
        else:
            result = pickle.loads(stored)
        if self.bundle is not None:
            self.bundle[key] = stored
        return result, dataclasses.replace(self, subject=hashlib.sha256(stored).hexdigest())
