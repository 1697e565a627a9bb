"""An image's embedding as a file, as docs/file-format.md specifies it. Imports no torch."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from freesam import __version__
from freesam.errors import FreesamError, first_line
from freesam.io.files import atomic_write, require_writable
from freesam.io.headers import has_key, header_bytes, read_metadata, with_checksum

FORMAT_VERSION = 2  # adds further levels. An embedding of one level is written as version 1.
SKETCH_SIDE = 8

_VERSION_KEY = "freesam.embedding_version"
_SIZES = ("original_size", "input_size")


@dataclass(frozen=True, eq=False)
class ModelIdentity:
    """Identifies the image encoder that made an embedding. `digest` and `sketch` decide whether two match."""

    source: str | None  # a Hugging Face id or a file's name, if the model came from `load`
    precision: str
    digest: str  # of the tensors that no precision changes
    sketch: np.ndarray  # float32, layers x 8 x 8: projections of the matrices, which precisions round

    def __str__(self) -> str:
        return f"{self.source or 'an unnamed model'} ({self.precision}, digest {self.digest[:8]})"


@dataclass(frozen=True, eq=False)
class StoredEmbedding:
    """A predictor's state for one image. Sizes are height and width in pixels."""

    features: np.ndarray  # float32, 1 x channels x grid x grid
    original_size: tuple[int, int]
    input_size: tuple[int, int]  # after resizing, before padding
    model: ModelIdentity
    further_levels: tuple[np.ndarray, ...] = ()  # float32, each with a batch axis of 1 and three more


def is_embedding(path: Path) -> bool:
    """Whether the header marks this as an embedding. It may still be damaged, or of a newer version."""
    return has_key(path, _VERSION_KEY)


def require_replaceable(path: Path) -> None:
    """Reject a path that is not writable, or that holds another safetensors file, such as a model."""
    require_writable(path)
    if _is_other_safetensors(path):
        raise FreesamError(f"cannot write {path}: it is a safetensors file that is not an embedding")


def embedding_bytes(embedding: StoredEmbedding) -> bytes:
    """The file's content, which is deterministic."""
    _require_sound(embedding)
    model, further = embedding.model, embedding.further_levels
    arrays = {"features": embedding.features, "model_sketch": model.sketch}
    arrays |= {f"features_{number}": level for number, level in enumerate(further, 1)}
    tensors = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    records = {
        "model": {"source": model.source, "precision": model.precision, "digest": model.digest},
        "checksums": _checksums(tensors),
        **{name: [int(side) for side in getattr(embedding, name)] for name in _SIZES},
    }
    metadata = {f"freesam.{name}": json.dumps(record) for name, record in records.items()}
    metadata |= {_VERSION_KEY: "2" if further else "1", "freesam.written_by": __version__}
    content = save(tensors, with_checksum(metadata))
    # safetensors writes the metadata in an order that changes from run to run.
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, memoryview(content)[end:]])


def write_embedding(path: Path, embedding: StoredEmbedding) -> None:
    """Write atomically: on failure, `path` is unchanged. Thread-safe."""
    require_replaceable(path)
    try:
        content = embedding_bytes(embedding)
        with atomic_write(path) as file:
            file.write_bytes(content)
    except (FreesamError, OSError) as error:
        raise FreesamError(f"cannot write {path}: {first_line(error)}") from error


def read_embedding(path: Path) -> StoredEmbedding:
    """Read and validate the file. Does not check that it matches a model."""
    try:
        _require_embedding(path)
        embedding = _parse(read_metadata(path, _VERSION_KEY, FORMAT_VERSION), path.read_bytes())
        _require_sound(embedding)
    except (FreesamError, OSError, SafetensorError) as error:
        raise FreesamError(f"{path}: {first_line(error)}") from error
    return embedding


def _is_other_safetensors(path: Path) -> bool:
    length, text = header_bytes(path) if path.is_file() else (0, b"")
    return 0 < length == len(text) and _VERSION_KEY.encode() not in text


def _require_embedding(path: Path) -> None:
    if not header_bytes(path)[0]:
        short = path.stat().st_size <= 8
        raise FreesamError("the file is truncated" if short else "not an embedding: not a safetensors file")
    if has_key(path, "freesam.format_version"):
        raise FreesamError("this is a converted model, not an embedding: give it to freesam.load")
    if _is_other_safetensors(path):
        raise FreesamError("not an embedding from freesam.save_embedding or `freesam embed`")


def _parse(metadata: dict[str, str], content: bytes) -> StoredEmbedding:
    try:
        tensors = load(content)
        model, checksums, original, resized = (
            json.loads(metadata[f"freesam.{name}"]) for name in ("model", "checksums", *_SIZES)
        )
        identity = ModelIdentity(
            model["source"], str(model["precision"]), str(model["digest"]), tensors["model_sketch"]
        )
        count = 0 if metadata[_VERSION_KEY] == "1" else max(1, len(tensors) - 2)
        further = tuple(tensors[f"features_{number}"] for number in range(1, count + 1))
        embedding = StoredEmbedding(tensors["features"], tuple(original), tuple(resized), identity, further)
    except KeyError as error:
        raise FreesamError(f"the file is damaged: {error} is missing or unknown") from error
    except (TypeError, ValueError) as error:
        raise FreesamError(f"the file's header is damaged: {first_line(error)}") from error
    if _checksums(tensors) != checksums:
        raise FreesamError("the file is damaged: a tensor has the wrong checksum")
    return embedding


def _require_sound(embedding: StoredEmbedding) -> None:
    for features in (embedding.features, *embedding.further_levels):
        if features.dtype != np.float32 or features.ndim != 4 or len(features) != 1:
            found = f"{features.dtype} of shape {list(features.shape)}"
            raise FreesamError(f"features must be float32 1 x C x H x W (one image), not {found}")
        if not np.isfinite(features).all():
            raise FreesamError("the features hold NaN or infinity")
    sketch = embedding.model.sketch
    if sketch.dtype != np.float32 or sketch.shape[1:] != (SKETCH_SIDE,) * 2 or not np.isfinite(sketch).all():
        raise FreesamError("the fingerprint of the model's weights is damaged")
    for name in _SIZES:
        size = getattr(embedding, name)
        if len(size) != 2 or not all(isinstance(side, int | np.integer) and side > 0 for side in size):
            raise FreesamError(f"{name} must be a height and a width in pixels, not {size!r}")


def _checksums(tensors: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(array.reshape(-1).view(np.uint8).data) for name, array in tensors.items()}
