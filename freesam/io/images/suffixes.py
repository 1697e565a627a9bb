"""Which file names are those of images."""

import os
from functools import cache

from PIL import Image

from freesam.io.images import heic, pillow, tiff

# Formats that hold images, and that no decoder here reads.
_UNREADABLE = frozenset(
    """
    .3fr .arw .cr2 .cr3 .crw .dng .erf .iiq .kdc .mrw .nef .nrw .orf .pef .raf .raw .rw2 .sr2 .srw .x3f
    .dcm .dicom .ima .mha .mhd .mnc .mrc .nii .nrrd
    .czi .dm3 .dm4 .ims .lif .mrxs .nd2 .oib .oif .oir .vms .vsi .zvi
    .bil .bip .bsq .ecw .img .nitf .ntf .sid
    .avif .bpg .dpx .exr .hdp .hdr .jls .jng .jxl .jxr .kra .ora .pam .pct .pict .psb .wdp .xcf
    .ai .emf .eps .pdf .ps .svg .svgz .wmf
    """.split()  # noqa: SIM905
)


@cache
def readable_suffixes() -> frozenset[str]:
    """In lower case, with the dot. Also those that need an extra, which their error then names."""
    formats = {*pillow.raster_formats(), "MPO"}  # which the JPEG decoder opens
    registered = (suffix for suffix, name in Image.registered_extensions().items() if name in formats)
    return frozenset((*registered, *tiff.SUFFIXES, *heic.SUFFIXES))


def looks_like_image(name: str | os.PathLike[str]) -> bool:
    """Whether the name ends like that of an image, be its format readable or not."""
    stem, suffix = os.path.splitext(os.fspath(name).lower())
    if suffix == ".gz":
        suffix = os.path.splitext(stem)[1]
    return suffix in _UNREADABLE or suffix in readable_suffixes()
