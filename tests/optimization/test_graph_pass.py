import copy
import logging
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import DEVICE, backend, randn
from places import ROOT
from torch import nn

from freesam.kernels import dispatch
from freesam.optimization.graph_pass.rewrite import fuse_attention

sdpa = F.scaled_dot_product_attention
SHAPE = (2, 3, 16, 16)  # as many tokens as channels, so that only the values show a mixed-up axis


def targets(*modules):
    graphs = [part.graph for m in modules for part in m.modules() if isinstance(part, torch.fx.GraphModule)]
    return [str(node.target) for graph in graphs for node in graph.nodes if node.op.startswith("call")]


def flash_count(*modules):
    return targets(*modules).count("freesam.flash_attn.default")


def leftovers(*modules):
    words = ("softmax", "scaled_dot_product", "matmul", "bmm", "einsum")
    return [target for target in targets(*modules) if any(word in target for word in words)]


def qkv(shape=SHAPE, dtype=torch.float32):
    return tuple(randn(*shape, dtype=dtype) for _ in range(3))


def assert_same(got, want, tolerance=1e-4):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that the backend hands on. They run as they are, since Inductor takes seconds for each."""
    seen = []

    def record(module, example_inputs, options):
        seen.append(module)
        return module.forward

    monkeypatch.setattr(torch._inductor, "compile", record)
    return seen


@pytest.fixture(params=["export", "compile"])
def run(request, graphs, caplog):
    """Runs a model through one of the two ways in; gives (output, rewritten graphs, logged report)."""

    def run(model, inputs):
        with caplog.at_level(logging.INFO, "freesam.graph_pass"):
            if request.param == "export":
                module = fuse_attention(model, inputs)
                graphs.append(module)
            else:
                module = torch.compile(model, backend="freesam", fullgraph=True)
            return module(*(x.clone() for x in inputs)), graphs, caplog.text

    return run


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.drop, self.scale = nn.Linear(32, 96, device=DEVICE), nn.Dropout(0.0), 0.25

    def forward(self, x):
        batch, tokens, width = x.shape
        q, k, v = self.qkv(x).view(batch, tokens, 3, 2, 16).permute(2, 0, 3, 1, 4)
        weights = self.drop((q @ k.mT * self.scale).softmax(-1))
        return x + (weights @ v).transpose(1, 2).reshape(batch, tokens, width)


def classic(q, k, v):
    return (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).softmax(-1) @ v


@pytest.mark.parametrize("attend", [sdpa, classic], ids=["sdpa", "written out"])
def test_acceptance(attend, run):
    def model(q, k, v):
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

    inputs = qkv((2, 8, 32, 128), torch.float16)
    out, graphs, _ = run(model, inputs)
    assert flash_count(*graphs) == 1 and not leftovers(*graphs)
    torch.testing.assert_close(out, model(*(x.float() for x in inputs)).half(), rtol=5e-3, atol=1e-3)


def scaled_in_place(q, k, v):
    scores = q @ k.mT
    scores.mul_(0.5)
    scores /= 3
    return scores.softmax(-1) @ v


def heads_in_the_batch(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2)).view(SHAPE)
    return torch.bmm(scores.softmax(3).view(6, 16, 16), v.flatten(0, 1))


def without_gradients(q, k, v):
    with torch.no_grad():
        return classic(q, k, v)


def under_autocast(q, k, v):
    with torch.autocast(DEVICE.type, torch.float16):
        return classic(q, k, v)


def einsum(first, axis, second):
    return lambda q, k, v: torch.einsum(second, (torch.einsum(first, q, k) * 0.3).softmax(axis), v)


SPELLINGS = {
    "sdpa causal": lambda q, k, v: sdpa(q[:, :, :9], k, v, is_causal=True, scale=0.4),
    "sdpa keywords": lambda q, k, v: sdpa(query=q, key=k, value=v, attn_mask=None, dropout_p=0.0),
    "sdpa 3-D": lambda q, k, v: sdpa(q[0], k[0], v[0]),
    "sdpa then view": lambda q, k, v: (
        sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2).contiguous().view(2, -1)
    ),
    "scale on q": lambda q, k, v: torch.softmax((q * 0.3) @ k.mT, dim=-1) @ v,
    "scale on k": lambda q, k, v: F.softmax(torch.matmul(q, (0.3 * k).permute(0, 1, 3, 2)), 3).matmul(v),
    "scale on both": lambda q, k, v: ((q / 2) @ (k.swapaxes(2, 3) / 3)).softmax(-1) @ v,
    "tensor scale on q": lambda q, k, v: ((q * v.std()) @ k.mT).softmax(-1) @ v,
    "no scale": lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
    "k given transposed": lambda q, k, v: (q @ k).softmax(-1) @ v,
    "scaled in place": scaled_in_place,
    "eval dropout": lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5, training=False) @ v,
    "other length": lambda q, k, v: classic(q, k[:, :, :5], v[:, :, :5]),
    "2-D": lambda q, k, v: (q[0, 0] @ k[0, 0].T).softmax(1) @ v[0, 0],
    "5-D": lambda q, k, v: classic(*(x.unflatten(2, (2, 8)) for x in (q, k, v))),
    "bmm": heads_in_the_batch,
    "einsum": einsum("b h i d, b h j d -> b h i j", -1, "b h i j, b h j d -> b h i d"),
    "einsum BNHD": einsum("bqhd,bkhd->bhqk", -1, "bhqk,bkhd->bqhd"),
    "einsum keys first": einsum("...qd,...kd->...kq", -2, "...kq,...kd->...dq"),
    "then view": lambda q, k, v: classic(*(x.transpose(1, 2) for x in (q, k, v))).view(32, -1),
    "in no_grad": without_gradients,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_is_fused(name, run):
    inputs = qkv()
    out, graphs, log = run(SPELLINGS[name], inputs)
    assert flash_count(*graphs) == 1 and not leftovers(*graphs)
    assert "fused 1 of 1" in log
    assert_same(out, SPELLINGS[name](*inputs))


MIXED = {
    "softmax dtype": lambda q, k, v: F.softmax(q @ k.mT / 4, -1, dtype=torch.float32).to(q.dtype) @ v,
    "float and back": lambda q, k, v: (q @ k.mT / 4).float().softmax(-1).type_as(v) @ v,
    "scores in fp32": lambda q, k, v: (q.float() @ k.float().mT / 4).softmax(-1).half() @ v,
    "q stays fp32": lambda q, k, v: (q.float().sin() @ k.float().mT / 4).softmax(-1).half() @ v,
    "autocast": lambda q, k, v: under_autocast(q.float().sin(), k, v),
}


@pytest.mark.parametrize("name", MIXED)
def test_mixed_precision_is_fused(name, run):
    inputs = qkv(dtype=torch.float16)
    out, graphs, _ = run(MIXED[name], inputs)
    assert flash_count(*graphs) == 1 and not leftovers(*graphs)
    assert_same(out, MIXED[name](*inputs), 5e-3)


def test_one_attention_feeds_the_next(run):
    def model(q, k, v):
        return classic(classic(sdpa(q, k, v), k, v), k, v)

    inputs = qkv()
    out, graphs, _ = run(model, inputs)
    assert flash_count(*graphs) == 3 and not leftovers(*graphs)
    assert_same(out, model(*inputs))


def test_scale_is_not_moved_past_a_write(run):
    def model(q, k, v):
        scaled = q * 0.3
        q[0].zero_()
        return (scaled @ k.mT).softmax(-1) @ v + q

    inputs = qkv()
    out, graphs, _ = run(model, inputs)
    assert flash_count(*graphs) == 1
    assert_same(out, model(*(x.clone() for x in inputs)))


def returns_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def overwrites_keys(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    k[0] = 0
    return weights @ v


LEFT = {
    "sdpa mask": (lambda q, k, v: sdpa(q, k, v, attn_mask=q), "a mask"),
    "bias": (lambda q, k, v: (q @ k.mT + v[0]).softmax(-1) @ v, "a mask"),
    "masked_fill": (lambda q, k, v: (q @ k.mT).masked_fill(q > 1, -1e9).softmax(-1) @ v, "a mask"),
    "weights returned": (returns_weights, "used again"),
    "fp64": (lambda q, k, v: classic(q.double(), k.double(), v.double()), "torch.float64"),
    "small heads": (lambda q, k, v: sdpa(q[..., :4], k[..., :4], v[..., :4]), "head size is 4"),
    "large heads": (lambda *xs: classic(*(x.repeat(1, 1, 1, 17) for x in xs)), "head size is 272"),
    "narrow values": (lambda q, k, v: classic(q, k, v[..., :8]), "8 for the values"),
    "grouped": (lambda q, k, v: sdpa(q, k[:, :1], v[:, :1], enable_gqa=True), "grouped"),
    "broadcast": (lambda q, k, v: classic(q, k[0], v[0]), "broadcast"),
    "other axis": (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, "not over the keys"),
    "mutation": (overwrites_keys, "modified in place"),
    "tensor scale": (lambda q, k, v: (q @ k.mT * v.std()).softmax(-1) @ v, "scale is a tensor"),
    "zero scale": (lambda q, k, v: sdpa(q, k, v, scale=0.0), "scale is 0.0"),
    "soft cap": (lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v, "`tanh`"),
    "weights transposed": (lambda q, k, v: (q @ k.mT).softmax(-1).transpose(2, 3) @ v, "`transpose`"),
    "sdpa dropout": (lambda q, k, v: sdpa(q, k, v, dropout_p=0.5), "dropout is active"),
    "dropout": (lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v, "dropout is active"),
}


@pytest.mark.parametrize("name", LEFT)
def test_left_alone_with_the_reason(name, run):
    model, reason = LEFT[name]
    inputs = qkv()
    torch.manual_seed(1)
    out, graphs, log = run(model, inputs)
    assert flash_count(*graphs) == 0
    assert "WARNING" in log and reason in log
    torch.manual_seed(1)
    assert_same(out, model(*inputs))


def filled_later():
    mask = torch.zeros(16, 16, device=DEVICE)
    mask[:, 3] = -9.0
    return mask


MASKS = {
    "zeros": (lambda: torch.zeros(16, 16, device=DEVICE), 2),
    "all True": (lambda: (torch.arange(16, device=DEVICE) >= 0).repeat(16, 1), 2),
    "some False": (lambda: (torch.arange(16, device=DEVICE) >= 1).repeat(16, 1), 0),
    "a literal zero": (lambda: torch.tensor(0.0, device=DEVICE).expand(16, 16), 2),
    "a literal bias": (lambda: torch.tensor([0.0, -9.0] * 8, device=DEVICE).expand(16, 16), 0),
    "filled later": (filled_later, 0),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_constant_mask_that_hides_nothing_is_dropped(name, run):
    make, count = MASKS[name]

    def model(q, k, v):
        mask = make()
        return sdpa(q, k, v, mask), (q @ k.mT + mask).softmax(-1) @ v

    inputs = qkv()
    out, graphs, _ = run(model, inputs)
    assert flash_count(*graphs) == count
    assert_same(out, model(*inputs))


def test_a_mask_that_is_an_input_is_kept_whatever_the_example_holds():
    assert flash_count(fuse_attention(sdpa, (*qkv(), torch.zeros(16, 16, device=DEVICE)))) == 0


def test_a_mask_that_is_a_buffer_is_kept_whatever_it_holds():
    class Masked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.zeros(16, 16, device=DEVICE))

        def forward(self, q, k, v):
            return sdpa(q, k, v, self.mask)

    assert flash_count(fuse_attention(Masked(), qkv())) == 0


def test_old_gpu_is_left_alone(monkeypatch):
    monkeypatch.setattr(dispatch, "unsupported_reason", lambda device: "the GPU is sm_75")
    module = fuse_attention(classic, [torch.empty(SHAPE, device="meta")] * 3)
    assert module.attention_report.left == [("softmax", "the GPU is sm_75")]
    assert flash_count(module) == 0


def test_a_gpu_whose_kernels_failed_their_trial_is_left_alone(monkeypatch):
    monkeypatch.setattr(dispatch, "unsupported_reason", lambda device: None)
    monkeypatch.setattr(dispatch, "backend", lambda device: backend("aten"))
    module = fuse_attention(classic, [torch.empty(SHAPE, device="meta")] * 3)
    assert "do not run with this Triton" in module.attention_report.left[0][1]
    assert flash_count(module) == 0


def test_a_classifier_is_no_attention():
    module = fuse_attention(lambda x, w: (x @ w).softmax(-1), (randn(4, 16), randn(16, 16)))
    assert str(module.attention_report) == "found no attention"


def test_one_example_tensor_may_stand_for_several_arguments():
    inputs = qkv()
    assert_same(fuse_attention(classic, [inputs[0]] * 3)(*inputs), classic(*inputs))


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="example_inputs"):
        fuse_attention(classic, None)
    with pytest.raises(TypeError, match="model"):
        fuse_attention("vit_b", ())


def test_eval_model_is_fused_and_frozen_and_the_original_is_not():
    model, x = nn.Sequential(Block(), Block()).eval(), randn(2, 5, 32)
    want = model(x)
    module = fuse_attention(model, x).eval()
    assert module.attention_report.fused == ["0", "1"]
    assert_same(module(x), want)
    assert_same(copy.deepcopy(module)(x), want)
    with pytest.raises(RuntimeError, match="does not require grad"):
        module(x).sum().backward()
    with pytest.raises(Exception, match=r"gradient|backward"):
        module(x.clone().requires_grad_()).sum().backward()
    with pytest.raises(Exception, match=r"Guard failed|shape"):
        module(randn(3, 5, 32))
    module.half()
    assert all(p.requires_grad for p in model.parameters()) and torch.equal(model(x), want)


def test_a_method_follows_the_mode_of_its_module():
    model, x = Block(), randn(2, 5, 32)
    assert flash_count(fuse_attention(model.forward, {"x": x})) == 0
    module = fuse_attention(model.eval().forward, {"x": x})
    assert flash_count(module) == 1
    assert_same(module(x=x), model(x))


def test_a_function_may_call_a_module():
    model, x = Block().eval(), randn(2, 5, 32)
    module = fuse_attention(lambda x: model(x), x)
    assert flash_count(module) == 1
    assert_same(module(x), model(x))
    assert model.qkv.weight.requires_grad


@pytest.mark.parametrize("training", [True, False], ids=["training", "input gradient"])
def test_wanted_gradients_are_kept(training):
    model, x = Block().train(training), randn(2, 5, 32).requires_grad_(not training)
    module = fuse_attention(model, (x,))
    assert flash_count(module) == 0 and "gradient" in module.attention_report.left[0][1]
    leaf = model.qkv.weight if training else x
    assert_same(torch.autograd.grad(module(x).sum(), leaf), torch.autograd.grad(model(x).sum(), leaf))


def test_backend_fuses_only_without_gradients(graphs, caplog):
    model, x = Block().eval(), randn(2, 5, 32)
    compiled, weight = torch.compile(model, backend="freesam"), model.qkv.weight
    assert_same(torch.autograd.grad(compiled(x).sum(), weight), torch.autograd.grad(model(x).sum(), weight))
    assert "torch.no_grad()" in caplog.text
    with torch.no_grad():
        assert_same(compiled(x), model(x))
    assert [flash_count(graph) for graph in graphs] == [0, 1]


@torch.no_grad()
def test_backend_with_dynamic_shapes_and_a_graph_break(graphs):
    block = Block().eval()

    def model(x):
        x = block(x)
        torch._dynamo.graph_break()
        return classic(x, x, x)

    compiled = torch.compile(model, backend="freesam", dynamic=True)
    for shape in [(4, 5, 32), (7, 9, 32), (6, 40, 32)]:
        x = randn(*shape)
        assert_same(compiled(x), model(x))
    assert [flash_count(graph) for graph in graphs] == [1, 1] and not leftovers(*graphs)
    block.scale = 0.5
    assert_same(compiled(x), model(x))


def test_backend_follows_a_scale_that_depends_on_the_head_size(graphs):
    compiled = torch.compile(classic, backend="freesam", dynamic=True)
    for width in (16, 24, 4):
        inputs = qkv((2, 3, 5, width))
        assert_same(compiled(*inputs), classic(*inputs))
    assert [flash_count(graph) for graph in graphs] == [1, 1, 0]


@torch.no_grad()
@pytest.mark.slow
def test_backend_through_inductor():
    model = Block().eval()
    compiled = torch.compile(model, backend="freesam", dynamic=True)
    for shape in [(4, 5, 32), (7, 9, 32)]:
        x = randn(*shape)
        assert_same(compiled(x), model(x))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    assert "freesam::flash_attn" in {event.name for event in profile.events()}


@pytest.mark.slow
def test_backend_is_found_through_the_entry_point(tmp_path):
    info = tmp_path / "freesam-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: freesam\nVersion: 0\n")
    entry = "freesam = freesam.optimization.graph_pass.backend:compile_graph"
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\n{entry}\n")
    path = os.pathsep.join([str(tmp_path), str(ROOT), *sys.path])
    code = "import sys, torch; torch.compile(abs, backend='freesam'); print('freesam' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.stdout.strip() == "True", done.stderr


@pytest.mark.parametrize("fused_attn", [True, False], ids=["sdpa", "written out"])
@torch.no_grad()
def test_timm_vit(fused_attn, run):
    vit = pytest.importorskip("timm.models.vision_transformer")
    model = vit.VisionTransformer(32, 8, embed_dim=32, depth=2, num_heads=2, num_classes=5).to(DEVICE).eval()
    for block in model.blocks:
        block.attn.fused_attn = fused_attn
    x = randn(2, 3, 32, 32)
    out, graphs, _ = run(model, (x,))
    assert flash_count(*graphs) == 2 and not leftovers(*graphs)
    assert_same(out, model(x))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch.no_grad()
def test_transformers_vit(implementation, run):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(image_size=32, patch_size=8, attn_implementation=implementation, **sizes)
    model, x = transformers.ViTModel(config).to(DEVICE).eval(), randn(2, 3, 32, 32)
    out, graphs, _ = run(model, (x,))
    assert flash_count(*graphs) == 2 and not leftovers(*graphs)
    assert_same(out.last_hidden_state, model(x).last_hidden_state)
