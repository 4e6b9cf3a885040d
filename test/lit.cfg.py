"""The configuration of `lit test`, which runs every `.mlir` file below this folder."""

import os
import sys

import lit.formats

config = globals()["config"]
config.name = "braze"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["inputs"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.join(config.test_source_root, os.pardir, "build", "lit")

config.substitutions += [
    (r"\bFileCheck\b", "filecheck"),
    ("%examples", os.path.join(config.test_source_root, os.pardir, "examples")),
]

# The tools are beside this Python when lit runs from a virtual environment that is not activated.
config.environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
config.environment.update({name: os.environ[name] for name in ("PYTHONPATH", "HOME") if name in os.environ})
