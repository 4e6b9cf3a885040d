"""DDP, FSDP2 and tensor parallelism follow eager's loss. Each rank is a process that runs ranks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("device", "size"),
    [pytest.param("cpu", 2, marks=pytest.mark.sweep), pytest.param("cuda", 1, marks=pytest.mark.gpu)],
)
def test_ranks(device, size, tmp_path):
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "BRAZE_OPTIONS": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("ranks.py"), device, tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank), str(size)], env=os.environ | settings) for rank in range(size)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
