"""The kinds of reduction, each as a state of named values and a rule that merges such states.

`reducer.py` has the means. Every other module here that defines a reducer is found by being here. They import only
`dialects.types` and each other.
"""

import importlib
import pkgutil

from braze.dialects.reducers.combine import combine, decayed, identity
from braze.dialects.reducers.number import Number
from braze.dialects.reducers.reducer import REDUCERS, Merge, Partial, Reducer, reducer_of

__all__ = ["REDUCERS", "Merge", "Number", "Partial", "Reducer", "combine", "decayed", "identity", "reducer_of"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
