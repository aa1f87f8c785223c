"""A link that goes silent.

The ranks run in a network namespace of their own, whose loopback is that link.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading

import pytest

SET_INTERFACE_FLAGS = 0x8914
ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
LAUNCHERS = {
    "gloo": ["sh", "-c", 'for rank in 0 1 2 3; do RANK=$rank "$@" & done; wait', "sh"],
    "mpi": [
        *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "4"),
        *("--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"),
    ],
}


def namespace():
    return os.readlink("/proc/self/ns/net")


def set_link(up):
    assert namespace() != os.environ["OUTER_NAMESPACE"]
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", up))


def gather_until_the_cut(device):
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])
    os.environ["WHOLEMEM_NODE_ID"] = str(rank // 2)
    import numpy as np

    import wholemem as wm

    plain = np.arange(1e6).reshape(-1, 100)
    wm.init(device, timeout=6 if device == "cpu" else 12)
    table = wm.Table.from_array(plain, layout="hierarchy")
    assert (table[:] == plain).all()
    if rank == 0:
        threading.Timer(0.2, set_link, [False]).start()
    with pytest.raises((wm.DeadlineError, wm.PeerLostError), match="gather"):
        while True:
            assert (table[:] == plain).all()
    with pytest.raises(wm.PoisonedError):
        table[0]
    print("told", flush=True)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_every_rank_learns_of_a_cut_link_and_exits(device, launcher):
    needed = ["unshare", LAUNCHERS[launcher][0]]
    if (
        not all(map(shutil.which, needed))
        or subprocess.run([*ALONE, "true"], capture_output=True).returncode
    ):
        pytest.skip(f"it needs {' and '.join(needed)}, and the right to make a network namespace")
    settings = {"OUTER_NAMESPACE": namespace(), "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "4"}
    settings |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    program = [sys.executable, __file__]
    command = [*ALONE, *program, "launch", *LAUNCHERS[launcher], *program, device]
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=120
    )
    assert done.stdout.count("told") == 4, done.stderr


if __name__ == "__main__":
    if sys.argv[1] == "launch":
        set_link(True)
        os.execvp(sys.argv[2], sys.argv[2:])
    gather_until_the_cut(sys.argv[1])
