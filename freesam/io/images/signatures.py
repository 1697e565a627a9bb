"""Naming a format that cannot be read, and what to do with such a file."""

import re
import zlib
from contextlib import suppress

HEAD = 1024  # bytes that are enough to tell

_SLICES = "export its slices as 16-bit PNG or TIFF"
_RENDER = "render it as PNG first"
_EXPORT = "convert it to TIFF or PNG"
_OME = "convert it to OME-TIFF, for example with Bio-Formats"
_GEO = "convert it to GeoTIFF, for example with gdal_translate"
_FORMATS = (
    (rb".{128}DICM", "DICOM", f"{_SLICES}, for example with pydicom"),
    (rb".{344}n[+i]1\0|.{4}n[+i]2\0", "NIfTI", f"{_SLICES}, for example with nibabel"),
    (rb"NRRD000", "NRRD", _SLICES),
    (rb"ObjectType *= *Image", "MetaImage", _SLICES),
    (rb".{208}MAP ", "MRC", _SLICES),
    (rb"%!|\xc5\xd0\xd3\xc6", "PostScript (EPS)", _RENDER),
    (rb"%PDF-", "PDF", _RENDER),
    (rb"\xd7\xcd\xc6\x9a|\x01\0\0\0.{36} EMF", "Windows metafile", _RENDER),
    (rb"(?i)\s*<(!doctype )?html", "HTML", "this may be a failed download"),
    (rb"(\xef\xbb\xbf)?\s*(<.*)?<svg", "SVG", _RENDER),
    (rb"ZISRAWFILE", "Zeiss CZI", _OME),
    (rb"\xda\xce\xbe\x0a", "Nikon ND2", _OME),
    (rb"\x70\0\0\0.{4}\x2a", "Leica LIF", _OME),
    (rb"NITF0", "NITF", _GEO),
    (rb"EHFA_HEADER_TAG", "Erdas Imagine", _GEO),
    (rb"CDF[\x01\x02\x05]", "NetCDF", _GEO),
    (rb"GRIB", "GRIB", _GEO),
    (rb"\x89HDF", "HDF5", _EXPORT),
    (rb"\x93NUMPY", "NumPy", "load it and pass the array, or save it as TIFF"),
    (rb"\x76\x2f\x31\x01", "OpenEXR", _EXPORT),
    (rb"#\?(RADIANCE|RGBE)", "Radiance HDR", _EXPORT),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "JPEG XL", _EXPORT),
    (rb"8BPS.{18}\0[\x10\x20]", "16-bit or 32-bit Photoshop", _EXPORT),
    (rb"FUJIFILMCCD-RAW|IIR[OS]|IIU\0|.{4}ftypcrx ", "camera raw", _EXPORT),
    (rb".{4}ftyp(isom|mp4|qt  |M4V)|RIFF.{4}AVI |\x1a\x45\xdf\xa3", "video", "extract its frames as images"),
    (rb"version https://git-lfs", "Git LFS pointer", "fetch the image with git lfs pull"),
)


def why_unreadable(head: bytes) -> str:
    """For a file that no decoder took."""
    with suppress(zlib.error):  # scans are usually gzipped
        head = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, HEAD)
    for signature, name, advice in _FORMATS:
        if re.match(signature, head, re.S):
            return f"not an image that freesam reads: {name} files are not supported; {advice}"
    return "not an image, or damaged, or in an unknown format"
