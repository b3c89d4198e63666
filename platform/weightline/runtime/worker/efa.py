"""Sees to it that a gang that was given EFA devices uses them. NCCL would fall back to TCP."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from weightline.base.errors import StageFailed

EFA_VARIABLE = "WEIGHTLINE_EFA"
"""Set on a node that has EFA devices."""
_PLUGINS = ("libnccl-net.so", "libnccl-net-ofi.so")
_OR_TCP = "To train over TCP, stop asking for EFA devices, or set NCCL_NET: Socket in env."
# In a process of its own: libfabric reads its variables once, and the plugin has yet to set some.
_FIND_A_DEVICE = """
import ctypes, sys
fabric, found = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
version, flags = fabric.fi_version(), ctypes.c_uint64(0)
sys.exit(bool(fabric.fi_getinfo(version, None, None, flags, None, ctypes.byref(found))))
"""


def require_efa() -> None:
    """Before NCCL starts, and after torch has loaded the CUDA libraries that a plugin may need."""
    # Given a network's name, NCCL takes that one or fails.
    if not os.environ.get(EFA_VARIABLE) or os.environ.get("NCCL_NET"):
        return
    plugin = _plugin_with_libfabric()
    os.environ.setdefault("NCCL_NET_PLUGIN", plugin)
    os.environ.setdefault("FI_PROVIDER", "efa")  # libfabric has a TCP provider of its own.
    paths = (
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    )
    if library := next((path for path in paths if "/libfabric.so" in path), None):
        command = [sys.executable, "-ISc", _FIND_A_DEVICE, library]
        if subprocess.run(command, check=False).returncode:
            raise StageFailed(
                f"the job asked for EFA, but {library} finds no such device, so NCCL would use "
                f"TCP. Check it with `fi_info -p efa` in the image, on that node. {_OR_TCP}"
            )


def _plugin_with_libfabric() -> str:
    """Under the names by which NCCL looks for one."""
    named = list(filter(None, os.environ.get("NCCL_NET_PLUGIN", "").split(",")))
    faults = []
    for name in named or _PLUGINS:
        file = name if "/" in name or ".so" in name else f"libnccl-net-{name}.so"
        try:
            if hasattr(ctypes.CDLL(file), "fi_getinfo"):
                return file
            faults.append(f"{file} is another network's plugin")
        except OSError as error:
            faults.append(str(error))
    raise StageFailed(
        "the job asked for EFA, but its image lacks libfabric or aws-ofi-nccl, so NCCL would use "
        f"TCP ({'; '.join(faults)}). Use an image that has both on its library path. {_OR_TCP}"
    )
