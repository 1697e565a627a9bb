"""Peak resident memory of `freesam segment` with one point, on a CPU.

python -m models.speed.cpu_memory FILE...
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from freesam.data import SAMPLE_IMAGE
from models.harness import cli

_UNIT = 1 if sys.platform == "darwin" else 1024  # of ru_maxrss, in bytes


def measure(*arguments: str | Path) -> tuple[str, str]:
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"the command failed: {arguments}")
    return f"{usage.ru_maxrss * _UNIT / 2**20:.0f}", f"{time.perf_counter() - start:.1f}"


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help="converted files")
    parser.add_argument("--image", type=Path, default=SAMPLE_IMAGE, metavar="FILE")
    args = parser.parse_args()
    cli.print_header(args.image.name, ["process", "peak MiB", "seconds"])
    cli.print_row("import torch", *measure("-c", "import torch"))
    for file in args.files:
        with tempfile.TemporaryDirectory() as out:
            options = "--point", "290,145", "--model", file, "--device", "cpu", "-o", out
            cli.print_row(file.name, *measure("-m", "freesam", "segment", args.image, *options))


if __name__ == "__main__":
    main()
