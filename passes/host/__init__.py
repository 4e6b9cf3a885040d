"""From a graph of kernel calls to a host program: order, buffers, and their reuse."""

from braze.passes.host.bufferize import Bufferize
from braze.passes.host.order import OrderLaunches
from braze.passes.host.reuse import ReuseBuffers

__all__ = ["Bufferize", "OrderLaunches", "ReuseBuffers"]
