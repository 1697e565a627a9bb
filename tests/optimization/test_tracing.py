"""Tracing cannot see freesam's kernels, so it is refused."""

import io
from functools import partial

import pytest
import torch
from kernel_cases import DEVICE
from tiny import tiny_sam
from tiny_vits import answer, hf_model, hf_sam, images, timm_vit

import freesam
from freesam.models.sam.convert import convert_sam

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
REFUSAL = "cannot be traced.*original float model"


class Answer(torch.nn.Module):
    """Gives a tensor, as a tracer needs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return answer(self.model, x)


def loaded(precision="int8"):
    return convert_sam(tiny_sam(img_size=32, patch_size=4), precision=precision, device=DEVICE).image_encoder


def jit_trace(model, x):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    torch.jit.trace(model, x)


def to_onnx(model, x):
    pytest.importorskip("onnx")
    torch.onnx.export(model, (x,), io.BytesIO(), dynamo=False)


MODELS = {
    "int8": loaded,
    "fp32": partial(loaded, "fp32"),
    "sam": lambda: freesam.optimize(tiny_sam(img_size=32, patch_size=4).image_encoder.to(DEVICE)),
    "timm": lambda: freesam.optimize(timm_vit()),
    "vit": lambda: Answer(freesam.optimize(hf_model("ViTModel"))),
    "hf-sam": lambda: Answer(freesam.optimize(hf_sam())),
}


@pytest.mark.parametrize("trace", [jit_trace, to_onnx])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_refused_and_still_runs(name, trace):
    model = MODELS[name]().eval()
    wanted = [model(images()) for _ in range(3)][-1]  # on a GPU, it has its CUDA graph by now
    with pytest.raises(freesam.FreesamError, match=REFUSAL):
        trace(model, images())
    assert torch.equal(model(images()), wanted)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("", (1, 3, 32, 32)),
        ("patch_embed", (1, 3, 32, 32)),
        ("neck", (1, 128, 8, 8)),
        *((f"blocks.0{part}", (1, 8, 8, 128)) for part in ("", ".attn", ".attn.qkv", ".mlp")),
    ],
)
@pytest.mark.parametrize("trace", [jit_trace, to_onnx])
def test_a_layer_alone_is_refused(name, shape, trace):
    layer, x = loaded().get_submodule(name), torch.zeros(shape, device=DEVICE)
    with pytest.raises(freesam.FreesamError, match=REFUSAL):
        trace(Answer(layer), x)
