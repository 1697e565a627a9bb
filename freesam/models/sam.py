"""segment-anything's model with its image encoder on freesam's layers."""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from freesam import memory
from freesam.errors import FallbackWarning, FreesamError
from freesam.kernels import dispatch
from freesam.kernels.checks import refuse_gradient
from freesam.layers.attention import FusedRelAttention
from freesam.layers.base import Layer, frozen
from freesam.layers.block import FusedBlock
from freesam.layers.graph import CAPTURING, Graph, NotCaptured, can_replay, has_hooks, may_capture
from freesam.layers.linear import FloatLinear
from freesam.layers.mlp import FusedMlp
from freesam.models import forks
from freesam.models.decoder import Prompts, decode
from freesam.models.full_size import frame_of, full_size
from freesam.models.sam_ends import FusedNeck, FusedPatchEmbed
from freesam.stock import ImageEncoderViT, Sam

WEIGHT_DTYPES = {"int8": torch.int8, "fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
PRECISIONS = tuple(WEIGHT_DTYPES)


def fuse_block(block: Any, dtype: torch.dtype) -> FusedBlock:
    """A block of segment-anything's encoder on floating-point layers of ours."""
    attn, mlp = block.attn, block.mlp
    qkv, proj, lin1, lin2 = (
        FloatLinear.of(layer, dtype) for layer in (attn.qkv, attn.proj, mlp.lin1, mlp.lin2)
    )
    attention = FusedRelAttention(qkv, proj, attn.rel_pos_h, attn.rel_pos_w, attn.scale)
    fused = FusedBlock(block.norm1, attention, block.norm2, FusedMlp(lin1, lin2))
    fused.window_size = block.window_size
    return fused


class FusedImageEncoder(Layer, ImageEncoderViT):
    """Maps normalised images [B, 3, S, S] to fp32 embeddings [B, 256, S / 16, S / 16]."""

    def __init__(
        self,
        img_size: int,
        patch_embed: FusedPatchEmbed,
        pos_embed: Tensor | None,
        blocks: list[FusedBlock],
        neck: FusedNeck,
        precision: str,
    ) -> None:
        super().__init__()
        self.img_size, self.precision = img_size, precision
        self._built_for = img_size
        self.patch_embed = patch_embed
        self.pos_embed = None if pos_embed is None else frozen(pos_embed)
        self.blocks = nn.ModuleList(blocks)
        self.neck = neck

    def _check(self, x: Tensor) -> None:
        if self.img_size != self._built_for:  # the position tables decide what attends to what
            raise FreesamError(
                f"this encoder is built for {self._built_for} pixels, and img_size is now {self.img_size}: "
                "change the size on the float model, and give that to freesam.optimize"
            )
        weight = self.patch_embed.proj.weight
        shape = (weight.shape[1], self.img_size, self.img_size)
        if x.shape[1:] != shape or not x.is_floating_point():
            wanted = " x ".join(map(str, shape))
            raise FreesamError(
                f"the encoder takes floating-point B x {wanted}, not {x.dtype} {list(x.shape)}"
            )
        if x.device != weight.device:
            raise FreesamError(f"the images are on {x.device} and the encoder is on {weight.device}")
        refuse_gradient("the image", x)

    def _encode(self, tokens: Tensor) -> Tensor:
        for block in self.blocks:
            tokens = block(tokens)
        return self.neck(tokens.permute(0, 3, 1, 2))

    def _replay(self, patches: Tensor, dtype: torch.dtype) -> Tensor | None:
        """The embeddings through the CUDA graph, or None if there can be none."""
        graph = self.cache.get("graph")
        # Launch first and ask afterwards: walking the modules then costs no GPU time.
        result = None if graph is None else graph(patches)
        if has_hooks(self):
            self.cache.pop("graph", None)
            message = "a forward hook inside the image encoder turns its CUDA graph off, which is slower"
            warnings.warn(message, FallbackWarning, stacklevel=3)
            return None
        if graph is not None and graph.is_current(self):
            return result
        with CAPTURING, contextlib.suppress(NotCaptured):
            if self.cache.get("graph") in (graph, None):
                self.cache.clear()
                if not may_capture():
                    return None
                self.cache["graph"] = Graph(
                    self,
                    lambda p: self._encode(self.patch_embed.embed(p, self.pos_embed)),
                    patches[:1].to(dtype),
                )
            return self.cache["graph"](patches)
        return None

    def forward(self, x: Tensor) -> Tensor:
        # Not as a decorator, which would import torch's compiler at every start.
        return (torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run)(x)

    def _run(self, x: Tensor) -> Tensor:
        self._check(x)
        dtype = dispatch.activation_dtype(WEIGHT_DTYPES[self.precision], x.device)
        if len(x) == 0:
            shape = (0, len(self.neck.get_parameter("0.weight")), *self.patch_embed.cut(x).shape[1:3])
            return x.new_empty(shape, dtype=torch.float32)
        advice = memory.IMAGES if len(x) > 1 else memory.MODEL
        with advice, torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            if can_replay(x.device) and (result := self._replay(self.patch_embed.cut(x), dtype)) is not None:
                return result
            # A hook expects the whole batch. Otherwise one image at a time needs least memory.
            parts = [x] if has_hooks(self) else x.split(1)
            return torch.cat(
                [self._encode(self.patch_embed(part.to(dtype), self.pos_embed)) for part in parts]
            )

    def extra_repr(self) -> str:
        return f"precision={self.precision}"


class FusedSam(Layer, Sam):
    """A Sam that `.half()` cannot damage: the decoder's masks suffer in anything under fp32."""

    def __init__(self, stock: Sam, encoder: FusedImageEncoder) -> None:
        super().__init__()
        self.image_encoder = encoder
        self.prompt_encoder = stock.prompt_encoder.float()
        self.mask_decoder = stock.mask_decoder.float()
        for name in ("pixel_mean", "pixel_std"):
            self.register_buffer(name, getattr(stock, name).float(), persistent=False)

    @torch.no_grad()
    def forward(
        self, batched_input: list[dict[str, Any]], multimask_output: bool, hq_token_only: bool = False
    ) -> list[dict[str, Tensor]]:
        """As segment-anything's, and an image may have zero prompts. SAM-HQ's programs pass `hq_token_only`,
        which only the HQ decoder reads."""
        if not batched_input:
            return []
        stock: Sam = self
        embeddings, _ = forks.embed(
            self, torch.stack([stock.preprocess(one["image"]) for one in batched_input])
        )
        outputs = []
        for one, embedding in zip(batched_input, embeddings, strict=True):
            prompts = Prompts(*map(one.get, ("point_coords", "point_labels", "boxes", "mask_inputs")))
            logits, scores = decode(self, embedding[None], prompts, multimask_output)
            frame = frame_of(self, one["image"].shape[-2:], one["original_size"])
            masks = full_size(self, logits, frame, stock.mask_threshold)
            outputs.append({"masks": masks, "iou_predictions": scores, "low_res_logits": logits})
        return outputs
