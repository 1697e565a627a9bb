import os
from functools import partial

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from segment_anything import SamPredictor
from tiny import tiny_sam
from torch.torch_version import TorchVersion

from freesam import FreesamError, read_image
from freesam.checkpoints import sources
from freesam.checkpoints.tensors import read_tensors
from freesam.data import SAMPLE_IMAGE
from freesam.loader import read_float
from freesam.models.family import hub_ids
from freesam.models.sam.architecture import build
from freesam.models.sam.layouts import to_stock_names
from freesam.models.sam.shapes import architecture_in

identify, locate = (partial(find, hub_ids=hub_ids()) for find in (sources.identify, sources.locate))

WRITERS = {
    "model.pth": torch.save,
    "model.safetensors": save_file,
    "legacy.pt": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "no-suffix": save_file,
    "torch.safetensors": torch.save,
}


def run(sam):
    image = torch.rand(3, 128, 96, generator=torch.Generator().manual_seed(0)) * 255
    prompt = {"image": image, "original_size": (128, 96), "boxes": torch.tensor([[10.0, 20, 80, 90]])}
    return sam([prompt], multimask_output=True)[0]["low_res_logits"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_model_that_wrote_it(tmp_path, name):
    original = tiny_sam()
    WRITERS[name](original.state_dict(), tmp_path / name)
    sam = read_float(tmp_path / name)
    assert not sam.training
    assert {tensor.device.type for tensor in [*sam.parameters(), *sam.buffers()]} == {"cpu"}
    torch.testing.assert_close(run(sam), run(original), rtol=0, atol=1e-6)


@pytest.mark.parametrize("zipped", [True, False])
def test_every_kind_of_tensor_is_read_without_an_unsafe_torch_load(tmp_path, monkeypatch, zipped):
    grid = torch.arange(24.0).view(4, 6)
    dtypes = torch.half, torch.bfloat16, torch.double, torch.bool, torch.int8, torch.int16, torch.int64
    state = {str(dtype): grid[1, :5].to(dtype) for dtype in dtypes}
    state |= {"whole": grid, "view": grid[1:, ::2].T, "scalar": grid[2, 3], "empty": torch.ones(0, 3)}
    state |= {"marked": grid + 1, "parameter": torch.nn.Parameter(grid + 2)}
    state["marked"].note = state["parameter"].note = "an attribute"
    torch.save(state, tmp_path / "all.pth", _use_new_zipfile_serialization=zipped)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cu128"))
    monkeypatch.delattr(torch, "load")
    torch.testing.assert_close(read_tensors(tmp_path / "all.pth"), state, rtol=0, atol=0)


def test_the_format_before_zip_is_called_truncated_wherever_it_is_cut(tmp_path):
    path = tmp_path / "legacy.pt"
    WRITERS[path.name]({"a": torch.ones(3), "b": torch.ones(2).half()}, path)
    for length in reversed(range(path.stat().st_size)):
        os.truncate(path, length)
        with pytest.raises(FreesamError, match="truncated, as by"):
            read_tensors(path)


def test_half_weights_become_float(tmp_path):
    torch.save(tiny_sam().half().state_dict(), tmp_path / "half.pth")
    assert {tensor.dtype for tensor in read_float(tmp_path / "half.pth").state_dict().values()} == {
        torch.float32
    }


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
def test_changing_the_model_leaves_the_file_alone(tmp_path, name):
    WRITERS[name](tiny_sam().state_dict(), tmp_path / name)
    before = (tmp_path / name).read_bytes()
    for parameter in read_float(tmp_path / name).parameters():
        parameter.data.zero_()
    assert (tmp_path / name).read_bytes() == before


@given(
    heads=st.integers(1, 3),
    head_size=st.sampled_from([14, 32, 80]),
    windows=st.lists(st.booleans(), min_size=1, max_size=3),
    window=st.integers(2, 5),
    patch=st.sampled_from([8, 16]),
    ratio=st.floats(0.5, 4),
)
def test_the_architecture_follows_from_the_shapes(heads, head_size, windows, window, patch, ratio):
    original = tiny_sam(
        embed_dim=heads * head_size,
        num_heads=heads,
        depth=len(windows),
        global_attn_indexes=[i for i, windowed in enumerate(windows) if not windowed],
        window_size=window,
        patch_size=patch,
        mlp_ratio=ratio,
    )
    sam = build(architecture_in(original.state_dict()))
    assert repr(sam) == repr(original)
    assert sam.image_encoder.img_size == 128
    layout = [(block.window_size, block.attn.num_heads) for block in sam.image_encoder.blocks]
    assert layout == [(window * windowed, heads) for windowed in windows]


def test_a_folder_must_point_to_one_checkpoint(tmp_path):
    with pytest.raises(FreesamError, match="holds no checkpoint"):
        locate(tmp_path)
    (tmp_path / "a.pth").touch()
    assert locate(tmp_path) == tmp_path / "a.pth"
    (tmp_path / "b.pth").touch()
    with pytest.raises(FreesamError, match=r"a\.pth, b\.pth"):
        locate(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert locate(str(tmp_path)) == tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("vit_x", "unknown model 'vit_x': use vit_b, vit_l, vit_h"),
        ("", "unknown model"),
        ("sam.pth", "no such checkpoint"),
        ("absent/sam.pth", "no such checkpoint"),
        ("absent/deep/folder", "no such checkpoint"),
        (None, "a name or a path"),
    ],
)
def test_a_source_that_cannot_exist_is_refused(source, message):
    with pytest.raises(FreesamError, match=message):
        identify(source)


def test_the_hub_is_asked_only_for_what_is_not_cached(tmp_path, monkeypatch):
    repository = tmp_path / "models--facebook--sam-vit-base"
    cached = repository / "snapshots" / "abc" / "model.safetensors"
    cached.parent.mkdir(parents=True)
    cached.touch()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    asked = []

    def download(hub_id, name):
        asked.append(hub_id)
        raise ConnectionError("the network is down\nand here is a page of detail")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert locate("vit_b") == locate("facebook/sam-vit-base") == cached
    with pytest.raises(FreesamError, match=r"sam-vit-huge: the network is down$"):
        locate("vit_h")
    assert asked == ["facebook/sam-vit-huge"]


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("image_encoder.pos_embed", None, "not a complete SAM"),
        ("image_encoder.pos_embed", torch.zeros(3), "impossible shape"),
        ("image_encoder.blocks.1.norm1.bias", None, "missing tensor image_encoder.blocks.1.norm1.bias"),
        ("image_encoder.blocks.0.gate", torch.zeros(1), "unexpected tensor image_encoder.blocks.0.gate"),
        ("image_encoder.neck.1.bias", torch.zeros(3), "wrongly shaped tensor image_encoder.neck.1.bias"),
        ("image_encoder.neck.1.bias", torch.zeros(32, dtype=torch.int8), "non-float"),
        ("epoch", 3, "plain state dict"),
    ],
)
def test_loading_is_strict(tmp_path, name, tensor, message):
    state = tiny_sam().state_dict() | {name: tensor}
    torch.save({key: value for key, value in state.items() if value is not None}, tmp_path / "bad.pth")
    with pytest.raises(FreesamError, match=f"bad.pth: .*{message}"):
        read_float(tmp_path / "bad.pth")


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("length", [0, 5, 100, 100_000])
def test_a_truncated_file_gives_one_line(tmp_path, name, length):
    WRITERS[name](tiny_sam().state_dict(), tmp_path / name)
    os.truncate(tmp_path / name, length)
    with pytest.raises(FreesamError, match=f"{name}: .*truncated") as caught:
        read_float(tmp_path / name)
    assert "\n" not in str(caught.value)


def test_a_repository_may_name_its_checkpoint_freely(tmp_path, monkeypatch):
    repository = tmp_path / "models--lab--cells"
    snapshot, asked = repository / "snapshots" / "abc", []

    def download(hub_id, name):
        asked.append(name)
        place = snapshot / name if name == "cells.pth" else repository / ".no_exist" / "abc" / name
        for file in (place, repository / "refs" / "main"):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("abc")
        if name != "cells.pth":
            raise EntryNotFoundError("no such file")
        return str(place)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda hub_id: ["README.md", "cells.pth"])
    assert locate("lab/cells") == locate("lab/cells") == snapshot / "cells.pth"
    assert asked == ["model.safetensors", "cells.pth"]


def test_a_trainers_folder_gives_its_model(tmp_path):
    for name in ("optimizer.pt", "pytorch_model.bin", "training_args.bin"):
        (tmp_path / name).touch()
    assert locate(tmp_path) == tmp_path / "pytorch_model.bin"
    (tmp_path / "model.safetensors.index.json").touch()
    with pytest.raises(FreesamError, match="shards"):
        locate(tmp_path)


def test_the_two_positional_matrices_of_transformers_must_agree():
    state = {
        "vision_encoder.pos_embed": torch.zeros(1),
        "shared_image_embedding.positional_embedding": torch.ones(2, 4),
        "prompt_encoder.shared_embedding.positional_embedding": torch.ones(2, 4),
    }
    assert len(to_stock_names(state)) == 2
    state["shared_image_embedding.positional_embedding"] += 1
    with pytest.raises(FreesamError, match="two different copies"):
        to_stock_names(state)


@pytest.mark.weights
def test_real_vit_b_in_stock_code_finds_the_coffee():
    predictor = SamPredictor(read_float("vit_b"))
    predictor.set_image(read_image(SAMPLE_IMAGE))
    box = torch.tensor([200, 92, 375, 198]).numpy()
    _, _, logits = predictor.predict(box=box, multimask_output=False)
    masks, scores, _ = predictor.predict(box=box, mask_input=logits, multimask_output=False)
    assert scores[0] > 0.9
    assert masks[0].sum() == pytest.approx(12_000, rel=0.15)
