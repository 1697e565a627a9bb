"""Stored embeddings. Every release must open the fixture: never make it again.

`PYTHONPATH=.:tests/support python tests/test_embeddings.py` is what made it.
"""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import segment_anything
import torch
from hypothesis import given
from hypothesis import strategies as st
from places import FIXTURES
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from tiny import decisive_sam, tiny_sam

import freesam
from freesam import FreesamError
from freesam.io.embeddings import StoredEmbedding, read_embedding, write_embedding
from freesam.io.headers import with_checksum
from freesam.models import identity

FIXTURE = FIXTURES / "embedding_v1.safetensors"
FIXTURE_MODEL = FIXTURE.with_name("format_v1.safetensors")
IMAGE = np.random.default_rng(0).integers(256, size=(60, 90, 3), dtype=np.uint8)
BOX = np.array([5, 5, 70, 50])


def embedded(sam, kind=freesam.SamPredictor):
    predictor = kind(sam)
    predictor.set_image(IMAGE)
    return predictor


@pytest.fixture(scope="module")
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint, device="cpu")


@pytest.fixture(scope="module")
def stored(sam, tmp_path_factory):
    path = tmp_path_factory.mktemp("embedding") / "image.safetensors"
    freesam.save_embedding(embedded(sam), path)
    return path


def assert_refused(sam, path, message):
    predictor = freesam.SamPredictor(sam)
    predictor.set_image(IMAGE[:20])
    features = predictor.features
    with pytest.raises(FreesamError, match=message) as caught:
        freesam.load_embedding(predictor, path)
    assert str(caught.value).startswith(f"{path}: ") and "\n" not in str(caught.value)
    assert predictor.features is features and predictor.is_image_set and predictor.original_size == (20, 90)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [freesam.SamPredictor, segment_anything.SamPredictor])
def test_a_round_trip_changes_no_bit(tiny_checkpoint, stored, tmp_path, kind, device):
    first = embedded(freesam.load(tiny_checkpoint, device=device), kind)
    freesam.save_embedding(first, str(tmp_path / "e.safetensors"))
    second = kind(first.model)
    freesam.load_embedding(second, stored)  # made on the CPU
    second.predict(box=BOX)
    freesam.load_embedding(second, tmp_path / "e.safetensors")
    assert torch.equal(second.features, first.features) and second.features.device.type == device
    assert (second.original_size, second.input_size) == ((60, 90), (85, 128))
    for got, wanted in zip(second.predict(box=BOX), first.predict(box=BOX), strict=True):
        np.testing.assert_array_equal(got, wanted)
    model = read_embedding(tmp_path / "e.safetensors").model
    assert (model.source, model.precision) == ("tiny.pth", "int8")


def test_every_form_of_a_checkpoint_is_the_same_model(sam, tiny_checkpoint, stored, tmp_path):
    freesam.save(sam, tmp_path / "fast.safetensors")
    tuned = decisive_sam()
    tuned.mask_decoder.iou_token.weight.data += 1
    forms = [
        *(freesam.load(tiny_checkpoint, device="cpu", precision=name) for name in ("fp16", "bf16", "fp32")),
        freesam.load(tmp_path / "fast.safetensors", device="cpu"),
        freesam.optimize(decisive_sam()),
        decisive_sam().half(),
        tuned,
    ]
    for form in forms:
        predictor = segment_anything.SamPredictor(form)
        freesam.load_embedding(predictor, stored)
        assert predictor.features.dtype == form.mask_decoder.iou_token.weight.dtype
        assert identity.is_same_encoder(identity.identity_of(form), identity.identity_of(tuned))


def test_a_layer_without_a_bias_is_the_same_after_conversion():
    stock, fast = tiny_sam(qkv_bias=False), freesam.optimize(tiny_sam(qkv_bias=False))
    assert identity.is_same_encoder(identity.identity_of(stock), identity.identity_of(fast))


def test_another_model_is_refused(stored):
    assert_refused(tiny_sam(seed=1), stored, r"another model: tiny.pth \(int8.* an unnamed model \(fp32")
    assert_refused(tiny_sam(depth=3), stored, "another model")


@pytest.mark.parametrize("int8", [False, True])
def test_a_merged_lora_on_one_block_is_another_model(stored, int8):
    tuned, generator = decisive_sam(), torch.Generator().manual_seed(0)
    weight = tuned.image_encoder.blocks[1].attn.qkv.weight.data
    change = torch.randn(384, 4, generator=generator) @ torch.randn(4, 128, generator=generator)
    weight += change * (0.1 * weight.norm() / change.norm())
    assert_refused(freesam.optimize(tuned) if int8 else tuned, stored, "blocks have other weights")


def test_the_weights_are_read_again_only_after_a_change(monkeypatch, stored):
    calls, fingerprint = [], identity._fingerprint
    monkeypatch.setattr(identity, "_fingerprint", lambda *parts: calls.append(1) or fingerprint(*parts))
    predictor = freesam.SamPredictor(decisive_sam())
    for _ in range(2):
        freesam.load_embedding(predictor, stored)
    assert len(calls) == 1
    predictor.model.load_state_dict(tiny_sam(seed=1).state_dict())
    assert_refused(predictor.model, stored, "another model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"freesam.embedding_version": "3"}, "format version 3.* upgrade"),
        ({"freesam.embedding_version": "2"}, "'features_1' is missing"),
        ({"freesam.embedding_version": None}, "not an embedding"),
        ({"freesam.model": None}, "freesam.model' is missing"),
        ({"freesam.model": "[]"}, "header is damaged"),
        ({"freesam.original_size": "[0, 5]"}, "original_size must be"),
        ({"freesam.input_size": "[85, 999]"}, "exceeds the model's 128"),
        ({"features": None}, "'features' is missing"),
        ({"features": np.full((1, 32, 8, 8), np.nan, np.float32)}, "NaN"),
        ({"features": np.zeros((1, 32, 4, 4), np.float32)}, r"shape \[1, 32, 4, 4\]"),
        ({"features": np.zeros((1, 32, 8, 8), np.float16)}, "not float16"),
    ],
)
def test_an_altered_file_is_refused(sam, stored, tmp_path, change, message):
    with safe_open(stored, "np") as file:
        entries = {**file.metadata(), **load_file(stored), **change}
    tensors = {name: value for name, value in entries.items() if isinstance(value, np.ndarray)}
    metadata = {name: value for name, value in entries.items() if isinstance(value, str)}
    metadata["freesam.checksums"] = json.dumps({name: zlib.crc32(t.tobytes()) for name, t in tensors.items()})
    save_file(tensors, tmp_path / "bad", with_checksum(metadata))
    assert_refused(sam, tmp_path / "bad", message)


@given(st.floats(0, 0.9999), st.booleans())
def test_a_cut_or_a_flipped_bit_is_refused(stored, share, cut):
    content = bytearray(stored.read_bytes())
    if cut:
        del content[int(share**4 * len(content)) :]
    else:
        content[-1 - int(share * 8192)] ^= 1
    stored.with_name("bad").write_bytes(content)
    with pytest.raises(FreesamError, match="truncated" if cut else "wrong checksum"):
        read_embedding(stored.with_name("bad"))


def test_models_and_embeddings_are_not_taken_for_each_other(sam, stored, tiny_checkpoint):
    assert_refused(sam, FIXTURE_MODEL, "converted model, not an embedding")
    assert_refused(sam, tiny_checkpoint, "not an embedding")
    assert_refused(sam, stored.with_name("absent"), "No such file")
    for load in (freesam.load, freesam.build_sam):
        with pytest.raises(FreesamError, match="embedding, not a model"):
            load(stored)


def test_a_failed_save_leaves_the_older_file(sam, tmp_path):
    predictor, path = embedded(sam), tmp_path / "e.safetensors"
    freesam.save_embedding(predictor, path)
    before, features = path.read_bytes(), predictor.features
    with pytest.raises(FreesamError, match="not a writable folder"):
        freesam.save_embedding(predictor, tmp_path / "absent" / "e")
    with pytest.raises(FreesamError, match="must be a SamPredictor"):
        freesam.save_embedding(sam, path)
    with pytest.raises(FreesamError, match="no image to save"):
        freesam.save_embedding(freesam.SamPredictor(sam), path)
    for predictor.features, message in [(features * torch.nan, "NaN"), (torch.cat([features] * 2), "shape")]:
        with pytest.raises(FreesamError, match=message):
            freesam.save_embedding(predictor, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_threads_write_arrays_of_any_layout(sam, tmp_path):
    model, path = identity.identity_of(sam), tmp_path / "e.safetensors"
    features = np.random.default_rng(0).random((8, 8, 32, 1), np.float32).T
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_embedding, [path] * 8, [StoredEmbedding(features, (6, 9), (85, 128), model)] * 8))
    np.testing.assert_array_equal(read_embedding(path).features, features)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_version_1_file_opens_with_its_model(device):
    predictor = freesam.SamPredictor(freesam.load(FIXTURE_MODEL, device=device))
    freesam.load_embedding(predictor, FIXTURE)
    np.testing.assert_array_equal(predictor.features.cpu().numpy(), load_file(FIXTURE)["features"])
    assert (predictor.original_size, predictor.input_size) == ((60, 90), (43, 64))
    assert predictor.predict(box=BOX)[0].shape == (3, 60, 90)


if __name__ == "__main__":
    freesam.save_embedding(embedded(freesam.load(FIXTURE_MODEL, device="cpu")), FIXTURE)
