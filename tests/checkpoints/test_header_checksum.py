"""No changed byte in a header opens as something else."""

import random
import zlib

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import tiny_sam

import freesam
from freesam.checkpoints.converted import read_header
from freesam.io.embeddings import embedding_bytes, read_embedding

KEY = "freesam.header_checksum"


@pytest.fixture
def files(tmp_path):
    sam = freesam.optimize(tiny_sam(depth=1, embed_dim=32))
    sam.mask_threshold = 0.25  # which its tensors alone would not give back
    predictor = freesam.SamPredictor(sam)
    predictor.set_image(np.zeros((60, 90), np.uint8))
    freesam.save(sam, tmp_path / "model")
    freesam.save_embedding(predictor, tmp_path / "embedding")
    return tmp_path


def model_in(path):
    sam = freesam.load(path, device="cpu")
    tensors = {name: tensor.numpy().tobytes() for name, tensor in sam.state_dict().items()}
    return read_header(path), sam.mask_threshold, tensors


def embedding_in(path):
    return embedding_bytes(read_embedding(path))


READERS = {"model": model_in, "embedding": embedding_in}


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def rewrite(path, metadata):
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize("kind", READERS)
def test_a_changed_byte_is_refused_or_changes_nothing(files, kind):
    """Each byte of the length and the metadata, and a sample of the tensors' entries."""
    content, rng = (files / kind).read_bytes(), random.Random(0)
    wanted, end = READERS[kind](files / kind), 8 + int.from_bytes(content[:8], "little")
    entries, opened = content.index(b'"data_offsets"'), []
    for place in [*range(entries), *rng.sample(range(entries, end), 40), *range(end - 8, end)]:
        byte = content[place]
        changed = rng.choice([byte ^ 1, byte ^ 1, byte ^ 1 << rng.randrange(8), byte ^ rng.randrange(1, 256)])
        with (files / kind).open("r+b") as file:
            file.write(content[:place] + bytes([changed]) + content[place + 1 : end])
        try:
            found = READERS[kind](files / kind)
        except freesam.FreesamError:
            continue
        assert found == wanted, place
        opened.append(place)
    assert len(opened) <= len(KEY) + 8  # the checksum's own name, and padding


@pytest.mark.parametrize(
    ("kind", "key", "old", "new"),
    [("model", "freesam.architecture", "0.25", "0.35"), ("embedding", "freesam.original_size", "60", "70")],
)
def test_a_changed_digit_is_called_damage(files, kind, key, old, new):
    metadata = metadata_of(files / kind)
    rewrite(files / kind, metadata | {key: metadata[key].replace(old, new)})
    with pytest.raises(freesam.FreesamError, match="header is damaged: it has the wrong checksum"):
        READERS[kind](files / kind)


@pytest.mark.parametrize("kind", READERS)
def test_the_checksum_is_as_specified_and_spares_other_tools_keys(files, kind):
    wanted, metadata = READERS[kind](files / kind), metadata_of(files / kind)
    rewrite(files / kind, metadata | {"format": "pt"})
    assert READERS[kind](files / kind) == wanted
    checksum = metadata.pop(KEY)
    text = b"".join(part.encode() + b"\0" for entry in sorted(metadata.items()) for part in entry)
    assert checksum == str(zlib.crc32(text))


def test_a_file_without_its_version_does_not_pass_for_a_state_dict(files):
    metadata = metadata_of(files / "model")
    del metadata["freesam.format_version"]
    rewrite(files / "model", metadata)
    with pytest.raises(freesam.FreesamError, match="header is damaged"):
        freesam.load(files / "model", device=torch.device("cpu"))
