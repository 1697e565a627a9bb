"""A script taking FOLDER PID...: when its stdin closes, it kills those processes and deletes the folder.

After a driver is killed, Ray's agents spend a minute trying to report it, and its temporary files stay.
"""

import contextlib
import shutil
import sys

import psutil


def main(folder: str, *pids: str) -> None:
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))  # psutil guards against pid reuse
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
