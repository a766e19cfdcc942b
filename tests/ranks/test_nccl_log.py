"""NCCL's transports, read from a log that is written as NCCL writes it."""

import os
import subprocess
import sys

import pytest

INFO = "pod:7:9 [0] NCCL INFO "
LINES = [
    f"{INFO}Using network Socket",
    f"{INFO}Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read",
    f"{INFO}Channel 00 : 0[0] -> 2[2] via SHM/direct/direct",
    f"{INFO}Channel 01/0 : 0[0] -> 8[0] [send] via NET/IB/3(1)/GDRDMA(PCI)/Shared",
    f"{INFO}Channel 01/0 : 8[0] -> 0[0] [receive] via NET/AWS Libfabric/12",
    "[2026-01-01 00:00:00] pod:7:9 [0] misc/ibvwrap.cc:9 NCCL WARN Call to ibv_reg_mr failed",
]
# More than the pipe holds, which must not block the writer.
PROGRAM = f"""
import os, sys
from disagg_worker.distributed.nccl_log import NcclLog
log = NcclLog()
with open(os.environ["NCCL_DEBUG_FILE"], "w") as file:
    print(*[{LINES[0]!r}] * 50_000, *{LINES!r}, sep="\\n", file=file)
settings = os.environ["NCCL_DEBUG"], os.environ["NCCL_DEBUG_SUBSYS"]
print(*settings, sorted(log.routes()), file=sys.stderr)
"""
ROUTES = ["NET/AWS Libfabric", "NET/IB/GDRDMA", "P2P", "SHM"]


def run(**variables):
    others = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.run(command, env=others | variables, capture_output=True, text=True)


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NCCL is Linux's")


def test_the_connections_are_read_and_only_warnings_are_passed_on():
    result = run()
    assert result.stderr == f"INFO INIT {ROUTES}\n"
    assert result.stdout.splitlines() == LINES[-1:]


def test_a_users_own_level_and_file_get_every_line(tmp_path):
    result = run(NCCL_DEBUG="info", NCCL_DEBUG_SUBSYS="COLL", NCCL_DEBUG_FILE=f"{tmp_path}/log.%p")
    assert (result.stderr, result.stdout) == (f"info COLL,INIT {ROUTES}\n", "")
    (file,) = tmp_path.glob("log.[0-9]*")
    assert file.read_text().splitlines()[50_000:] == LINES
