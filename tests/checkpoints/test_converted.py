import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from places import ROOT
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from tiny import decisive_sam

import freesam
from freesam.checkpoints import converted_io, origin
from freesam.checkpoints.converted import is_converted
from freesam.data import SAMPLE_IMAGE
from freesam.io.headers import with_checksum
from freesam.loader import checkpoint_of

QKV = "image_encoder.blocks.0.attn.qkv"


def logits(sam):
    predictor = freesam.SamPredictor(sam)
    predictor.set_image(SAMPLE_IMAGE)
    return predictor.predict(box=[20, 30, 200, 220], return_logits=True)[0]


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def rewrite(path, edit):
    """As another writer would have made it: the header's checksum fits."""
    tensors, metadata = {name: t.clone() for name, t in load_file(path).items()}, metadata_of(path)
    edit(tensors, metadata)
    save_file(tensors, path, with_checksum(metadata))


def replacing(key, old, new):
    return lambda _, metadata: metadata.update({key: metadata[key].replace(old, new, 1)})


@pytest.fixture(scope="module")
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint, device="cpu")


@pytest.fixture
def file(sam, tmp_path):
    freesam.save(sam, tmp_path / "sam.safetensors")
    return tmp_path / "sam.safetensors"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["int8", "fp16", "bf16", "fp32"])
def test_a_file_gives_the_masks_of_its_writer_bit_for_bit(tiny_checkpoint, tmp_path, precision, device):
    written = freesam.load(tiny_checkpoint, device=device, precision=precision)
    freesam.save(written, tmp_path / "sam")
    read = freesam.load(tmp_path / "sam", device=device)
    assert str(read) == str(written)
    assert not any(module.training for module in read.modules())
    assert np.array_equal(logits(read), logits(written))


def test_an_optimized_sam_keeps_its_own_sizes_and_settings(tmp_path):
    model = decisive_sam(embed_dim=80, num_heads=5, img_size=96, mlp_ratio=2.5)
    model.pixel_mean += 9
    model.mask_threshold = 0.5
    model.prompt_encoder.no_mask_embed.weight = model.prompt_encoder.not_a_point_embed.weight
    freesam.save(freesam.optimize(model), tmp_path / "sam")
    read = freesam.load(tmp_path / "sam", device="cpu")
    assert np.array_equal(logits(read), logits(model))
    assert read.mask_threshold == 0.5
    assert checkpoint_of(read) is None


def test_the_metadata_says_how_the_file_was_made(file, tiny_checkpoint, tmp_path):
    metadata = metadata_of(file)
    assert is_converted(file)
    assert not any(map(is_converted, (tiny_checkpoint, tmp_path, tmp_path / "absent")))
    assert json.loads(metadata["freesam.source"])["file"] == "tiny.pth"
    assert json.loads(metadata["freesam.calibration"])["data"] == "built_in"
    assert str(tiny_checkpoint.parent) not in str(metadata)
    freesam.save(pickle.loads(pickle.dumps(freesam.load(file, device="cpu"))), file)
    assert metadata_of(file) == metadata


def test_a_file_has_the_usual_permissions(file, tmp_path):
    (tmp_path / "plain").touch()
    assert file.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_model_outlives_its_file_and_inference_mode(file, sam):
    with torch.inference_mode():
        read = freesam.load(file, device="cpu")
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert not any(tensor.is_inference() for tensor in read.state_dict().values())
    assert np.array_equal(logits(read), logits(sam))


def test_another_precision_is_refused(file):
    with pytest.raises(freesam.FreesamError, match="holds int8 weights: for fp16, load the checkpoint"):
        freesam.load(file, device="cpu", precision="fp16")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t, m: t.pop(f"{QKV}.gain"), f"missing tensor {QKV}.gain"),
        (lambda t, m: t.update(extra=torch.ones(1)), "unexpected tensor extra"),
        (lambda t, m: t.update({f"{QKV}.shift": torch.ones(3)}), r"shift: \[3\], not \[384\]"),
        (lambda t, m: t.update(pixel_std=t["pixel_std"].half()), "pixel_std is torch.float16"),
        (lambda t, m: t[f"{QKV}.scales"][7].fill_(torch.nan), f"NaN or infinity in tensor {QKV}.scales"),
        (lambda t, m: t[f"{QKV}.weight"][5, 5].bitwise_xor_(1), f"wrong checksum for tensor {QKV}.weight"),
        (lambda t, m: m.pop("freesam.recipes"), "freesam.recipes is missing"),
        (replacing("freesam.format_version", "1", "2"), "format version 2.*upgrade"),
        (replacing("freesam.precision", "8", "4"), "unknown precision 'int4'"),
        (replacing("freesam.recipes", "_64", "_128"), f"{QKV}: rotation is 'regular_hadamard_128'"),
        (replacing("freesam.recipes", "[]", "[3]"), r"kept_columns is \[3\]"),
        (replacing("freesam.recipes", "[]", '[],"sparse":true'), "sparse is True"),
        (replacing("freesam.architecture", '"sam"', '"sam9"'), "unknown model family 'sam9'"),
        (replacing("freesam.architecture", '"heads"', '"rope":1,"heads"'), "architecture.*'rope'"),
        (replacing("freesam.architecture", '"patch_size":16', '"patch_size":0'), "architecture is damaged"),
    ],
)
def test_what_is_wrong_with_a_file_is_named(file, edit, message):
    rewrite(file, edit)
    with pytest.raises(freesam.FreesamError, match=message):
        freesam.load(file, device="cpu")


def test_a_truncated_file_is_named(file):
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(freesam.FreesamError, match=r"truncated: it has [\d,]+ of [\d,]+ bytes"):
        freesam.load(file, device="cpu")


def changed(change):
    model = freesam.optimize(decisive_sam())
    change(model)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (decisive_sam, "its encoder is not one that freesam.load gives"),
        (lambda: torch.nn.Linear(1, 1), "one that freesam.load gives, not Linear"),
        (lambda: freesam.optimize(decisive_sam().half()), "is torch.float16, not torch.float32"),
        (lambda: changed(lambda m: m.pixel_std.fill_(torch.inf)), "NaN or infinity in tensor pixel_std"),
        (lambda: changed(lambda m: setattr(m.image_encoder.neck[1], "eps", 0.1)), "neck.1.eps is 0.1"),
        (lambda: changed(lambda m: setattr(m.image_encoder.neck[1], "eps", None)), "neck.1.eps is None"),
        (
            lambda: changed(lambda m: m.mask_decoder.output_upscaling.__setitem__(2, torch.nn.ReLU())),
            "output_upscaling.2 is a ReLU",
        ),
    ],
)
def test_a_model_that_would_not_come_back_is_not_saved(tmp_path, make, message):
    with pytest.raises(freesam.FreesamError, match=f"cannot save this model: .*{message}"):
        freesam.save(make(), tmp_path / "sam")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["predictor", "predictor of optimize"])
def test_a_model_pickled_by_version_0_1_0_can_be_saved(tmp_path, name):
    model = torch.load(ROOT / "tests/released/objects.pickle", weights_only=False)[name].model
    assert all(block.attn.window_size == block.window_size for block in model.image_encoder.blocks)
    freesam.save(model, tmp_path / "sam")
    assert np.array_equal(logits(freesam.load(tmp_path / "sam", device="cpu")), logits(model))


def test_bad_destinations_are_refused(sam, tiny_checkpoint, tmp_path):
    for path, message in [
        (tmp_path, "it is a folder"),
        (tmp_path / "absent" / "sam", "not a writable folder"),
        (tiny_checkpoint, "the float checkpoint that the model came from"),
        (None, "must be a path"),
    ]:
        with pytest.raises(freesam.FreesamError, match=message):
            freesam.save(sam, path)


def test_a_full_disk_is_named_and_spares_the_older_file(sam, file, monkeypatch):
    def fill(tensors, path, metadata):
        path.write_bytes(b"half")
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    before = file.read_bytes()
    monkeypatch.setattr(converted_io, "save_file", fill)
    with pytest.raises(freesam.FreesamError, match=r"cannot write .* MB\): No space left on device"):
        freesam.save(sam, file)
    assert list(file.parent.iterdir()) == [file]
    assert file.read_bytes() == before


def test_a_write_that_the_system_cuts_short_leaves_nothing(sam, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(freesam.FreesamError, match="File too large"):
            freesam.save(sam, tmp_path / "sam")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_the_float_source_is_found_only_with_the_same_content(tiny_checkpoint, tmp_path, monkeypatch):
    (tmp_path / "far").mkdir()
    source = shutil.copy(tiny_checkpoint, tmp_path / "far" / "mine.pth")
    freesam.save(freesam.load(source, device="cpu"), tmp_path / "sam")
    read = freesam.load(tmp_path / "sam", device="cpu")
    assert checkpoint_of(read) == source.resolve()
    monkeypatch.setenv("FREESAM_CACHE", "off")
    assert checkpoint_of(read) is None
    beside = source.rename(tmp_path / "mine.pth")
    assert checkpoint_of(read) == beside
    torch.save(decisive_sam(1).state_dict(), beside)
    assert checkpoint_of(read) is None


def test_a_named_source_is_fetched_for_the_check(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("FREESAM_CACHE", "off")
    monkeypatch.setattr(origin, "fetch", lambda name: tiny_checkpoint)
    freesam.save(freesam.load("vit_b", device="cpu"), tmp_path / "sam")
    assert json.loads(metadata_of(tmp_path / "sam")["freesam.source"])["hub_id"] == "facebook/sam-vit-base"
    assert checkpoint_of(freesam.load(tmp_path / "sam", device="cpu")) == tiny_checkpoint
