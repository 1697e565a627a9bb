"""The PyTorch encoders that freesam is measured against.

Each is built from a stock fp32 encoder, which it leaves untouched, and maps fp32 B x 3 x S x S images to
fp32 B x C x S/16 x S/16 embeddings.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from segment_anything.modeling import ImageEncoderViT
from segment_anything.modeling.common import LayerNorm2d
from segment_anything.modeling.image_encoder import Block
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from models.harness.measure import Encoder

T = TypeVar("T")

_TRANSFORMERS_NAMES = {
    "blocks.": "layers.",
    ".norm": ".layer_norm",
    "patch_embed.proj": "patch_embed.projection",
    "neck.0": "neck.conv1",
    "neck.1": "neck.layer_norm1",
    "neck.2": "neck.conv2",
    "neck.3": "neck.layer_norm2",
}


def stock(encoder: ImageEncoderViT, device: torch.device, dtype: torch.dtype) -> Encoder:
    """segment-anything's own code. The neck stays in fp32, because ViT-H's overflows fp16."""
    model = copy.deepcopy(encoder)
    neck, model.neck = model.neck.to(device), nn.Identity()
    model.to(device, dtype)
    return lambda images: neck(model(images.to(dtype)).float())


def stock_autocast(encoder: ImageEncoderViT, device: torch.device) -> Encoder:
    """segment-anything's own code under fp16 autocast, which is how most people make it faster."""
    model = copy.deepcopy(encoder).to(device)

    def encode(images: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.float16):
            return model(images).float()

    return encode


def llm_int8(encoder: ImageEncoderViT, device: torch.device, threshold: float) -> Encoder:
    """Stock with LLM.int8's linear layers. Threshold 0 is W8A8 with per-token and per-channel scales."""
    from freesam.int8_ops import LLMInt8Linear

    model = copy.deepcopy(encoder)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, LLMInt8Linear(layer.to(device), threshold=threshold).cpu())
    return stock(model, device, torch.float32 if device.type == "cpu" else torch.float16)


def transformers_sdpa(encoder: ImageEncoderViT, device: torch.device, dtype: torch.dtype) -> Encoder:
    """transformers' SamVisionModel with its SDPA attention."""
    from transformers import SamVisionConfig, SamVisionModel

    blocks = encoder.blocks
    config = SamVisionConfig(
        hidden_size=encoder.pos_embed.shape[-1],
        output_channels=encoder.neck[0].out_channels,
        num_hidden_layers=len(blocks),
        num_attention_heads=blocks[0].attn.num_heads,
        image_size=encoder.img_size,
        patch_size=encoder.patch_embed.proj.kernel_size[0],
        window_size=max(block.window_size for block in blocks),
        global_attn_indexes=[i for i, block in enumerate(blocks) if not block.window_size],
        mlp_dim=blocks[0].mlp.lin1.out_features,
        attn_implementation="sdpa",
    )
    with torch.device("meta"):
        model = SamVisionModel(config).eval()
    state = {}
    for name, tensor in encoder.state_dict().items():
        for old, new in _TRANSFORMERS_NAMES.items():
            name = name.replace(old, new)
        state[name] = tensor.to(device, dtype)
    model.vision_encoder.load_state_dict(state, assign=True)
    return lambda images: model(images.to(dtype)).last_hidden_state.float()


class FoldedBlock(nn.Module):
    """A block whose attention needs no mask, because the bias is part of the product of q' and k'.

    q' = [q * scale, row terms, column terms] and k' = [k, onehot(key row), onehot(key column)].

    The matmuls skip the padding tokens, whose k and v would be the layer's bias: with that bias taken out
    they are zero. k's bias cancels in the softmax, and v's moves into the projection's.
    """

    def __init__(self, block: Block) -> None:
        super().__init__()
        block = copy.deepcopy(block).requires_grad_(False)
        attn = block.attn
        self.norm1, self.norm2, self.mlp = block.norm1, block.norm2, block.mlp
        self.qkv, self.proj = attn.qkv, attn.proj
        self.heads, self.scale = attn.num_heads, attn.scale
        self.window = (len(attn.rel_pos_h) + 1) // 2

        biases = self.qkv.bias.view(3, -1)
        self.proj.bias += self.proj.weight @ biases[2]
        biases[1:] = 0
        # One more row each makes the two tables 4 * window rows, which cuBLAS's 16-byte alignment prefers.
        tables = torch.cat([F.pad(table, (0, 0, 0, 1)) for table in (attn.rel_pos_h, attn.rel_pos_w)])
        self.tables = nn.Buffer(tables.repeat(self.heads, 1, 1))

    def forward(self, x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream [B, H, W, C] is passed as two terms, so their sum fuses into the next norm."""
        x = x + update
        x = x + self.proj(self._attend(self.qkv(self.norm1(x))))
        return x, self.mlp(self.norm2(x))

    def _attend(self, qkv: Tensor) -> Tensor:
        batch, grid, size = qkv.shape[0], qkv.shape[1], self.window
        q, k, v = qkv.view(batch, grid, grid, 3, self.heads, -1).unbind(3)
        by_offset = torch.bmm(q.flatten(0, 2).transpose(0, 1), self.tables.mT)
        by_offset = by_offset.transpose(0, 1).unflatten(0, (batch, grid, grid))
        q, k, v, by_offset = (self._to_windows(part) for part in (q, k, v, by_offset))

        # Slot s stands for key row s, and slot size + s for key column s. cuDNN wants a multiple of 8
        # channels: the spare slots are zero in k', so what q' holds there does not matter.
        slots = 2 * size + -(q.shape[3] + 2 * size) % 8
        slot = torch.arange(slots, device=q.device)
        token = torch.arange(size * size, device=q.device)[:, None]
        row, column = token // size, token % size
        offset = torch.where(slot < size, row - slot + size - 1, column - slot + 4 * size - 1)
        onehot = (slot == row) | (slot == column + size)
        shape = (*q.shape[:3], slots)
        q = torch.cat([q * self.scale, by_offset.gather(3, offset.clamp_min(0).expand(shape))], 3)
        k = torch.cat([k, onehot.to(k.dtype).expand(shape)], 3)
        out = F.scaled_dot_product_attention(q.contiguous(), k.contiguous(), v, scale=1.0)

        count = -(-grid // size)
        out = out.reshape(batch, count, count, self.heads, size, size, -1).permute(0, 1, 4, 2, 5, 3, 6)
        return out.reshape(batch, count * size, count * size, -1)[:, :grid, :grid].contiguous()

    def _to_windows(self, x: Tensor) -> Tensor:
        """[B, H, W, heads, D] to [windows, heads, tokens, D]. Inductor turns this into index arithmetic."""
        size = self.window
        if overhang := -x.shape[1] % size:
            x = F.pad(x, (0, 0, 0, 0, 0, overhang, 0, overhang))
        x = x.unflatten(2, (-1, size)).unflatten(1, (-1, size)).permute(0, 1, 3, 5, 2, 4, 6)
        return x.flatten(4, 5).flatten(0, 2)


class FoldedEncoder(nn.Module):
    """The encoder on folded blocks, channels last throughout."""

    # LayerNorm is scale-invariant, so smaller neck weights prevent fp16 overflow at no cost.
    _NECK_SCALE = 1 / 16

    def __init__(self, encoder: ImageEncoderViT) -> None:
        super().__init__()
        stem = encoder.patch_embed.proj
        self.patch = stem.kernel_size[0]
        self.stem = nn.Buffer(stem.weight.detach().flatten(1))
        self.positions = nn.Buffer((encoder.pos_embed + stem.bias).detach())
        self.blocks = nn.ModuleList(FoldedBlock(block) for block in encoder.blocks)
        first, second = (encoder.neck[i].weight.detach() * self._NECK_SCALE for i in (0, 2))
        self.neck1 = nn.Buffer(first.flatten(1))
        self.neck2 = nn.Buffer(second.contiguous(memory_format=torch.channels_last))
        self.norms = copy.deepcopy(nn.ModuleList([encoder.neck[1], encoder.neck[3]]))

    def patches(self, images: Tensor) -> Tensor:
        """A view of B x 3 x S x S images as [B, H, W, 3, patch, patch]."""
        cut = images.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))
        return cut.permute(0, 2, 4, 1, 3, 5)

    def forward(
        self, patches: Tensor, run_block: Callable[..., tuple[Tensor, Tensor]] = FoldedBlock.forward
    ) -> Tensor:
        x = F.linear(patches.flatten(3), self.stem)
        update = self.positions.expand_as(x).contiguous()
        for block in self.blocks:
            x, update = run_block(block, x, update)
        x = self._norm(0, F.linear(x + update, self.neck1))
        x = F.conv2d(x.permute(0, 3, 1, 2), self.neck2, padding=1)
        return self._norm(1, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def _norm(self, index: int, x: Tensor) -> Tensor:
        norm: LayerNorm2d = self.norms[index]
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps * self._NECK_SCALE**2)


def compile_blocks(backend: str = "inductor") -> Callable[..., tuple[Tensor, Tensor]]:
    """`FoldedBlock.forward`, compiled once for all window blocks and once for all global ones."""
    torch.compiler.reset()  # Earlier models and batch sizes would count towards the recompile limit.
    return torch.compile(FoldedBlock.forward, backend=backend, dynamic=False, fullgraph=True)


def captured(run: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
    """A graph of the call, and the result that each replay overwrites."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    # cuDNN alone: an error is better than a slower attention that flatters every other route.
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        with torch.cuda.stream(stream):
            for _ in range(2):
                run()
        with torch.cuda.graph(graph, stream=stream):
            return graph, run()


class Compiled:
    """The compiled baseline: fp16, compiled blocks and cuDNN's attention, all in one CUDA graph.

    It serves one batch size, that of its first call.
    """

    def __init__(self, encoder: ImageEncoderViT, device: torch.device, dtype: torch.dtype) -> None:
        if device.type != "cuda":
            raise ValueError("the compiled baseline needs a CUDA device")
        self.model = FoldedEncoder(encoder).to(device, dtype)
        self.dtype = dtype
        self.graph: torch.cuda.CUDAGraph | None = None

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        patches = self.model.patches(images)
        if self.graph is None:
            self.input = patches.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
            self.graph, self.output = captured(partial(self.model, self.input, compile_blocks()))
        self.input.copy_(patches)
        self.graph.replay()
        return self.output.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
