"""The options for reading an image file, and their checks against the file's header."""

from typing import NamedTuple

from freesam.errors import FreesamError

MAX_PIXELS = 2**30
EXTRA = "an extra: pip install 'freesam[tiff]'"  # tifffile and imagecodecs


class Request(NamedTuple):
    page: int = 0
    bands: tuple[int, ...] | None = None  # from 1
    max_pixels: int = MAX_PIXELS
    stretch: str = "auto"  # from `parse_stretch`
    no_data: tuple[float, ...] = ()  # as in `Raster`

    def check_bands(self, count: int) -> None:
        if self.bands is not None and max(self.bands) > count:
            raise FreesamError(
                f"no band {max(self.bands)}: the image has only {count} band{'s' * (count != 1)}"
            )

    def check_page(self, pages: int) -> None:
        if self.page >= pages:
            # Without the page's number, which the command line and Python may count differently.
            raise FreesamError(f"no such page: the file has only {pages} page{'s' * (pages != 1)}")

    def check_size(self, width: int, height: int) -> None:
        if width < 1 or height < 1:
            raise FreesamError("the image has no pixels")
        if width * height > self.max_pixels:
            raise self.too_large(f"{width} x {height} = {width * height:,} pixels")

    def too_large(self, size: str) -> FreesamError:
        return FreesamError(
            f"{size} is over the limit of {self.max_pixels:,.0f}; --max-pixels (max_pixels) raises it"
        )
