"""Files shipped with the package. README.md in this folder has the credits."""

from pathlib import Path

SAMPLE_IMAGE = Path(__file__).with_name("coffee.jpg")
