"""Shares a launch's programs among the threads of torch's own OpenMP pool. ctypes releases the GIL meanwhile."""

import ctypes
import functools
import os
from collections.abc import Callable

import torch

from braze.runtime.cache.disk import Bundle, Cache
from braze.runtime.devices.cpu import code, host

# A thread takes this many turns at the programs, so that one that starts late or is preempted holds up little.
TURNS = 8

# A job is six i64: the kernel, its parameters, its programs, those of one turn, the next to take, and the error flags.
DRIVER = """
llvm.func @worker(%job: !llvm.ptr) {
  %at1 = llvm.getelementptr %job[1] : (!llvm.ptr) -> !llvm.ptr, i64
  %at2 = llvm.getelementptr %job[2] : (!llvm.ptr) -> !llvm.ptr, i64
  %at3 = llvm.getelementptr %job[3] : (!llvm.ptr) -> !llvm.ptr, i64
  %next = llvm.getelementptr %job[4] : (!llvm.ptr) -> !llvm.ptr, i64
  %errors = llvm.getelementptr %job[5] : (!llvm.ptr) -> !llvm.ptr, i64
  %kernel = llvm.load %job : !llvm.ptr -> !llvm.ptr
  %parameters = llvm.load %at1 : !llvm.ptr -> !llvm.ptr
  %programs = llvm.load %at2 : !llvm.ptr -> i64
  %turn = llvm.load %at3 : !llvm.ptr -> i64
  llvm.br ^take
^take:
  %first = llvm.atomicrmw add %next, %turn monotonic : !llvm.ptr, i64
  %more = llvm.icmp "slt" %first, %programs : i64
  llvm.cond_br %more, ^run, ^done
^run:
  %last = llvm.add %first, %turn : i64
  %flags = llvm.call %kernel(%parameters, %first, %last) : !llvm.ptr, (!llvm.ptr, i64, i64) -> i32
  %wide = llvm.zext %flags : i32 to i64
  %before = llvm.atomicrmw _or %errors, %wide monotonic : !llvm.ptr, i64
  llvm.br ^take
^done:
  llvm.return
}
"""

_Kernel = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_Parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_Pause = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
SOFT_PAUSE = 1

_is_forked = False


def _note_fork() -> None:
    """The child may have the bookkeeping of a pool that torch started, but none of its threads. A region would hang."""
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def _region() -> Callable[..., None] | None:
    """What starts a parallel region. From now on, the pool's threads end before a fork, and start again when needed.

    A kernel may start them where eager would not have, and torch's own ops would then hang in a forked child.
    """
    start, pause = map(host.address_of, ("GOMP_parallel", "omp_pause_resource_all"))
    if start is None or pause is None:
        return None
    os.register_at_fork(before=functools.partial(_Pause(pause), SOFT_PAUSE))
    return _Parallel(start)


def load_worker(cache: Cache, bundle: Bundle | None) -> code.MachineCode:
    return code.load(DRIVER, ["worker"], cache, bundle)


def starter(
    entry: int, parameters: "ctypes.Array[ctypes.c_int64]", programs: int, worker: code.MachineCode | None
) -> Callable[[], int]:
    """Runs all the programs, on the pool if given its `worker`, and returns their error flags. It is for one thread."""
    alone = functools.partial(_Kernel(entry), parameters, ctypes.c_int64(0), ctypes.c_int64(programs))
    if worker is None or (region := _region()) is None:
        return alone
    job = (ctypes.c_int64 * 6)(entry, ctypes.addressof(parameters), programs)

    def together() -> int:
        threads = torch.get_num_threads()
        if threads == 1 or _is_forked:
            return alone()
        job[3:] = [max(1, programs // (TURNS * threads)), 0, 0]
        # Always the whole team: the pool would end the threads that a smaller one left out, and start them again.
        region(worker.addresses[0], job, threads, 0)
        errors: int = job[5]
        return errors

    return together
