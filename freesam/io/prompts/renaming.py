"""How Label Studio, Roboflow and CVAT change an image's name."""

import re
from urllib.parse import unquote

_ADDED = re.compile(
    r"""(?:^|(?<=/)) (?: (?!(?:19|20)\d\d[01]\d[0-3]\d) [0-9a-f]{8} (?:-|__) )+  # Label Studio's, but no date
      | _[A-Za-z]{3,4} \.rf\. [0-9A-Za-z]{20,32}  # Roboflow's
      | ^obj_\w+_data/  # CVAT's folder""",
    re.VERBOSE,
)


def decoded(url: str) -> str:
    """The path in a URL. Label Studio serves local files as /data/local-files/?d=PATH."""
    return unquote(re.sub(r"^.*/local-files/?\?d=|\?.*=.*", "", url))


def spellings(reference: str) -> list[str]:
    """What the image may be called, most likely first. Only in a URL is a ? sure to start a query."""
    first = decoded(reference) if "://" in reference else reference
    return list(dict.fromkeys((first, reference, decoded(reference), _ADDED.sub("", decoded(reference)))))


def words(stem: str) -> tuple[bool, str]:
    """Whether a tool renamed the file, and its stem without the punctuation that the tools replace."""
    original = unquote(_ADDED.sub("", stem))
    return original != stem, " ".join(re.findall(r"[^\W_]+", original))


def caution(reference: str, path: str) -> str | None:
    """A warning, if one of two names that match is of Roboflow's copy, and the other of the original."""
    if (".rf." in reference) == (".rf." in path):
        return None
    risk = "the boxes are misplaced if Roboflow cropped, padded or augmented the images"
    return f"matching Roboflow's copies to their originals, such as {reference} to {path}: {risk}"
