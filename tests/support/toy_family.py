"""A second model family, in one file. It differs from SAM 1 wherever the interface leaves it free to.

It stretches an image to a square, has two feature levels, and gives two masks for a point. Its features are
colours, and a mask is the pixels whose colour is the prompt's, so it segments flat shapes exactly.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from freesam.checkpoints.converted_io import blank_linear
from freesam.kernels import dispatch
from freesam.kernels.mask_frame import Frame
from freesam.layers.linear import FloatLinear, cast_linears, swap_linears
from freesam.models.family import Family, Row
from freesam.models.segmenter import Decoded, Embedding, Segmenter
from freesam.quantize.calibrate import quantize_block
from freesam.quantize.synthetic import synthetic_image

ROW = Row("toy_family:ToyFamily", {})
SIDE = 96
TOLERANCES = 0.15, 0.3  # of a point's two masks, in colour
THRESHOLD = 5.0


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        basis = torch.linalg.qr(torch.randn(64, 3, generator=torch.Generator().manual_seed(0)))[0]
        self.lift = nn.Sequential(FloatLinear(basis, None))

    def forward(self, pixels):
        """[B, H, W, 3] from 0 to 1, to features at that size and at a quarter of it."""
        dtype = dispatch.activation_dtype(self.lift[0].weight.dtype, pixels.device)
        fine = self.lift(pixels.to(dtype)).float().permute(0, 3, 1, 2)
        return fine, F.avg_pool2d(fine, 4)


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.toy_encoder = Encoder()


class ToySegmenter(Segmenter):
    def __init__(self, toy):
        self.encoder = toy.toy_encoder

    def level_shapes(self):
        return [(64, SIDE, SIDE), (64, SIDE // 4, SIDE // 4)]

    def frame(self, size):
        return Frame(SIDE, (SIDE, SIDE), size)

    def embed(self, images):
        embeddings = []
        for image in images:
            pixels = torch.tensor(image.copy(), device=self.device).permute(2, 0, 1)[None] / 255
            square = F.interpolate(pixels, (SIDE, SIDE), mode="nearest-exact").permute(0, 2, 3, 1)
            embeddings.append(Embedding(self.encoder(square), self.frame(image.shape[:2])))
        return embeddings

    def decode(self, embeddings, prompts, multimask, min_score=-math.inf):
        return [self._decode(one, batch, multimask) for one, batch in zip(embeddings, prompts, strict=True)]

    def _decode(self, embedding, prompts, multimask):
        fine, coarse = (level[0] for level in embedding.levels)
        if prompts.boxes is None:
            x, y = prompts.points[:, 0].long().clamp(0, SIDE - 1).T
            colours = fine[:, y, x]
        else:
            x, y = (prompts.boxes.view(-1, 2, 2).mean(1) / 4).long().clamp(0, SIDE // 4 - 1).T
            colours = coarse[:, y, x]
        distances = (fine - colours.T[..., None, None]).norm(dim=1)
        tolerances = fine.new_tensor(TOLERANCES[: 2 if multimask else 1])
        logits = THRESHOLD + 50 * (tolerances[:, None, None] - distances[:, None]).sign()
        return Decoded(logits, (1 - tolerances / 3).expand(len(logits), -1), THRESHOLD)


class ToyFamily(Family):
    def recognizes(self, tensors):
        return "toy_encoder.lift.0.weight" in tensors

    def read(self, tensors):
        toy = Toy()
        toy.load_state_dict(tensors)
        return toy.eval()

    def convert(self, model, *, precision, device, images=None, progress=None):
        if precision == "int8":
            quantize_block(model.toy_encoder.lift, synthetic_image(SIDE, SIDE).permute(1, 2, 0)[None] / 255)
        else:
            cast_linears(model, precision)
        return model.to(device)

    def architecture(self, model):
        return {"family": "toy"}

    def blank(self, architecture, precision):
        toy = Toy()
        swap_linears(toy, lambda layer: blank_linear(layer, precision))
        return toy.eval()

    def owns(self, model):
        return isinstance(model, Toy)

    def segmenter(self, model):
        return ToySegmenter(model)
