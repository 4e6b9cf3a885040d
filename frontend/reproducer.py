"""Saves the graph when compiling it fails, so that the failure can be repeated without the model."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterator

from braze.dialects.writer import Writer
from braze.runtime.triton_adapter import TritonError


def _is_internal(error: Exception) -> bool:
    """The pipeline and the kernel bank each note where they were."""
    return isinstance(error, TritonError) or any(
        note.startswith("in Braze's") for note in getattr(error, "__notes__", ())
    )


@contextlib.contextmanager
def reproducible(module: bytes) -> Iterator[None]:
    """`module` is the importer's, pickled."""
    try:
        yield
    except Exception as error:
        if _is_internal(error):
            with contextlib.suppress(OSError):
                with tempfile.NamedTemporaryFile("w", prefix="braze-", suffix=".mlir", delete=False) as file:
                    file.write(Writer().module(pickle.loads(module)))
                error.add_note(f"To repeat this: braze run {file.name}")
        raise
