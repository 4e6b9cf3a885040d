"""A process that checks the seeds that it is sent. A crash or a hang costs only this process."""

import argparse
import logging
import multiprocessing
import os
import signal
import warnings
from multiprocessing.connection import Connection


def serve(connection: Connection, args: argparse.Namespace, cache: str) -> None:
    """For each seed, sends ("started", script), perhaps ("shrinking", report), and then (verdict, report)."""
    os.environ["BRAZE_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache
    # The command decides when to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Torch makes a lock. With this method it has no name, and so leaves nothing behind if the process is killed.
    multiprocessing.set_start_method("fork", force=True)
    import torch

    from braze.tools.fuzz.generate import generate
    from braze.tools.fuzz.program import Program, Settings
    from braze.tools.fuzz.shrink import Failure, run, shrink

    def report(program: Program, failure: Failure) -> str:
        return "".join(f"# {line}\n" for line in failure.message.splitlines()) + program.script()

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    target = Settings(args.device, args.simulate, args.skip_triton)
    while (seed := connection.recv()) is not None:
        program = generate(seed, args.elements, target)
        connection.send(("started", program.script()))
        result = run(program)
        if isinstance(result, Failure):
            connection.send(("shrinking", report(program, result)))
        if args.device != "cpu":
            # After a fault on the device this raises, and a new process takes over.
            torch.cuda.synchronize()
        if isinstance(result, Failure):
            connection.send(("failed", report(*shrink(program, result, args.shrink))))
        else:
            connection.send((result, ""))
