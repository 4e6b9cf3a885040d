"""From a graph of kernel calls to a host program: order, buffers, streams, their reuse, early starts and bursts.

It imports `nest`, and `schedule` for prices.
"""

from braze.passes.host.bufferize import Bufferize
from braze.passes.host.bursts import MarkBursts
from braze.passes.host.order import OrderLaunches
from braze.passes.host.overlap import OverlapLaunches
from braze.passes.host.reuse import ReuseBuffers
from braze.passes.host.streams import AssignStreams

__all__ = ["AssignStreams", "Bufferize", "MarkBursts", "OrderLaunches", "OverlapLaunches", "ReuseBuffers"]
