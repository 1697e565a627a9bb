"""`python weights/convert.py SOURCE -o FILE [--calibrate FOLDER] [--device D]`: `freesam convert`."""

import sys

from freesam.cli.main import app

if __name__ == "__main__":
    app(["convert", *sys.argv[1:]], prog_name="freesam")
