"""From `torch.compile` to an executor. It imports `runtime`.

Its folders, each of which may import those before it: `compat`, `fx`, `importer`, and then `tracing`, `autograd`,
`report` and `verify`. Above them stand `compiled.py`, then `saved`, then `backend.py`, the entry point.
"""

import torch

from braze.runtime.compat import versions

versions.require("torch", torch.__version__)
