"""Starting another Python that runs one of our functions.

Not `multiprocessing`, which either forks a process that holds CUDA or runs the user's script again.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_FEWEST_CORES = 4
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def cores_to_share() -> int:
    """This process's cores, or 0 if other processes would not help. A frozen or embedded Python has no
    program to start."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    can_start = os.name == "posix" and Path(sys.executable or "").name.lower().startswith("python")
    return cores if can_start and cores >= _FEWEST_CORES else 0


def start(function: Callable[..., None], *numbers: int, **options: Any) -> "subprocess.Popen[bytes]":
    """Call a module's function with `numbers` there. Its stdin is a pipe that closes when this process ends.

    options: for `subprocess.Popen`.
    """
    call = f"from {function.__module__} import {function.__name__} as main; main(*{numbers})"
    return subprocess.Popen(
        [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]; {call}", *map(str, sys.path)],
        stdin=subprocess.PIPE,
        env=os.environ | _ONE_THREAD,
        start_new_session=True,  # Ctrl-C is for this process to handle
        **options,
    )
