"""Each layout that people bring, through `freesam.load`, against the float model that wrote it."""

import argparse
import collections
import copy
import functools
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tiny import tiny_sam
from torch import nn

import freesam

BOX = torch.tensor([[0.1, 0.2, 0.6, 0.7]])


def picture(size):
    return torch.rand(3, size, size, generator=torch.Generator().manual_seed(0)) * 255


def logits(sam):
    size = sam.image_encoder.img_size
    prompt = {"image": picture(size), "original_size": (size, size), "boxes": BOX * size}
    return sam([prompt], multimask_output=True)[0]["low_res_logits"]


def assert_loads_as(source, expected):
    # The second int8 load comes from the cache.
    for precision, error, agreement in [("fp32", 1e-4, 0.999), ("int8", 0.02, 0.99), ("int8", 0.02, 0.99)]:
        found = logits(freesam.load(source, device="cpu", precision=precision))
        assert (found - expected).norm() / expected.norm() < error
        assert ((found > 0) == (expected > 0)).float().mean() > agreement


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


class Dataset(list):
    """Stands for the objects of a training script."""

    def __init__(self):
        super().__init__([1, 2])
        self.transform = functools.partial(picture, 3)
        self.sampler = self.append


def medsam(sam):
    optimizer = torch.optim.AdamW(sam.parameters())
    return {"model": sam.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3, "loss": np.float64(1)}


def micro_sam(sam):
    init = {
        "train_dataset": Dataset(),
        "loss": nn.MSELoss(),
        "device": torch.device("cpu"),
        "options": argparse.Namespace(ids={1, 2}, counts=collections.defaultdict(int), mean=np.ones(3)),
    }
    return {
        "init": init,
        "model_state": collections.OrderedDict(prefixed("sam.", sam.state_dict(keep_vars=True))),
        "decoder_state": {"out_conv.weight": torch.ones(3), "steps": torch.tensor(1)},
        "best_metric": np.float32(0.5),
    }


def compiled_encoder(sam):
    state = sam.state_dict()
    return {f"module.{k.replace('image_encoder.', 'image_encoder._orig_mod.')}": v for k, v in state.items()}


LAYOUTS = {
    "meta": lambda sam: sam.state_dict(),
    "medsam": medsam,
    "micro-sam": micro_sam,
    "lightning": lambda sam: {"state_dict": prefixed("model.sam.", sam.state_dict()), "epoch": 1},
    "parallel": lambda sam: prefixed("module.", sam.state_dict()),
    "compiled": lambda sam: prefixed("_orig_mod.module.sam.", sam.state_dict()),
    "compiled encoder": compiled_encoder,
    "pixel statistics": lambda sam: sam.state_dict() | dict(sam.named_buffers()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_wrappers_and_prefixes(tmp_path, layout):
    sam = tiny_sam()
    torch.save(LAYOUTS[layout](sam), tmp_path / "sam.pth")
    assert_loads_as(tmp_path / "sam.pth", logits(sam))


@pytest.mark.parametrize("layout", ["medsam", "micro-sam"])
@pytest.mark.parametrize("protocol", [2, 4])
def test_training_state_in_the_format_before_zip(tmp_path, layout, protocol):
    sam = tiny_sam()
    others = {"raw": torch.zeros(3, dtype=torch.float8_e5m2), "random": torch.get_rng_state()}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": False}
    torch.save(others | LAYOUTS[layout](sam), tmp_path / "sam.pth", **options)
    assert_loads_as(tmp_path / "sam.pth", logits(sam))


@pytest.mark.parametrize("layout", ["meta", "micro-sam"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_saved_on_a_gpu(tmp_path, monkeypatch, layout, dtype):
    sam = tiny_sam().to(dtype)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save(LAYOUTS[layout](sam), tmp_path / "sam.pth")
    assert b"cuda:7" in (tmp_path / "sam.pth").read_bytes()
    rounded = tiny_sam()
    rounded.load_state_dict(sam.state_dict())
    assert_loads_as(tmp_path, logits(rounded))


@pytest.mark.parametrize("layout", ["meta", "micro-sam"])
def test_an_archive_that_was_compressed(tmp_path, layout):
    sam = tiny_sam()
    torch.save(LAYOUTS[layout](sam), tmp_path / "sam.pth")
    with (
        zipfile.ZipFile(tmp_path / "sam.pth") as stored,
        zipfile.ZipFile(tmp_path / "small.pth", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    assert_loads_as(tmp_path / "small.pth", logits(sam))


def test_a_folder_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    vision = {"hidden_size": 64, "mlp_dim": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 128, "window_size": 3, "global_attn_indexes": [1]}
    config = transformers.SamConfig(
        vision_config=vision | {"output_channels": 32, "num_pos_feats": 16},
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 64, "iou_head_hidden_dim": 32},
    )
    torch.manual_seed(0)
    model = transformers.SamModel(config).eval()
    for name, parameter in model.named_parameters():
        parameter.data = 0.1 * torch.randn_like(parameter) + ("norm" in name and name.endswith("weight"))
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        pixels = tiny_sam().preprocess(picture(128))[None]
        assert_loads_as(tmp_path, model(pixels, input_boxes=BOX[None] * 128).pred_masks[0])


@pytest.mark.parametrize(("width", "hidden"), [(384, 1536), (168, 696)])
def test_slimsam(tmp_path, width, hidden):
    sam = tiny_sam(embed_dim=width, num_heads=12, mlp_ratio=(hidden + 0.5) / width)
    save_file(sam.state_dict(), tmp_path / "slim.safetensors")
    assert_loads_as(tmp_path, logits(sam))


def test_blocks_pruned_to_widths_of_their_own(tmp_path):
    sam = tiny_sam()
    for block, heads, size, hidden in zip(sam.image_encoder.blocks, (3, 5), (14, 32), (90, 200), strict=True):
        attn = block.attn
        attn.num_heads, attn.scale = heads, size**-0.5
        attn.qkv, attn.proj = nn.Linear(128, 3 * heads * size), nn.Linear(heads * size, 128)
        for table in (attn.rel_pos_h, attn.rel_pos_w):
            table.data = table.data[:, :size].clone()
        block.mlp.lin1, block.mlp.lin2 = nn.Linear(128, hidden), nn.Linear(hidden, 128)
    torch.save(sam.state_dict(), tmp_path / "pruned.pth")
    assert_loads_as(tmp_path, logits(sam))


@pytest.mark.parametrize(
    ("size", "rows"), [(256, 31), (256, 127), (512, 63), (512, 127), (512, 31), (224, 127), (128, 127)]
)
def test_another_resolution(tmp_path, size, rows):
    sam = tiny_sam(img_size=size, window_size=14, embed_dim=64)
    attn, generator = sam.image_encoder.blocks[1].attn, torch.Generator().manual_seed(0)
    for table in (attn.rel_pos_h, attn.rel_pos_w):
        table.data = torch.randn(rows, 32, generator=generator)
    torch.save(sam.state_dict(), tmp_path / "small.pth")
    assert_loads_as(tmp_path, logits(sam))


class AdaptedQkv(nn.Module):
    """LoRA under micro-sam's names."""

    def __init__(self, qkv, thirds):
        super().__init__()
        self.qkv_proj, self.thirds = qkv, thirds
        for third in thirds:
            self.add_module(f"w_a_linear_{third}", nn.Linear(128, 4, bias=False))
            self.add_module(f"w_b_linear_{third}", nn.Linear(4, 128, bias=False))

    def forward(self, x):
        parts = dict(zip("qkv", self.qkv_proj(x).chunk(3, -1), strict=True))
        for third in self.thirds:
            down, up = (self.get_submodule(f"w_{side}_linear_{third}") for side in "ab")
            parts[third] = parts[third] + up(down(x))
        return torch.cat(list(parts.values()), -1)


def test_the_lora_of_micro_sam_is_merged(tmp_path):
    sam = tiny_sam()
    base = copy.deepcopy(sam)
    torch.manual_seed(0)
    for block, thirds in zip(sam.image_encoder.blocks, ("qv", "qkv"), strict=True):
        block.attn.qkv = AdaptedQkv(block.attn.qkv, thirds)
    adapted = nn.ModuleList(block.attn.qkv for block in sam.image_encoder.blocks)
    wrapper = nn.ModuleDict({"peft_blocks": adapted, "sam": sam})
    torch.save({"model_state": prefixed("sam.", wrapper.state_dict())}, tmp_path / "lora.pt")
    assert not torch.allclose(logits(sam), logits(base), atol=1e-3)
    assert_loads_as(tmp_path, logits(sam))
