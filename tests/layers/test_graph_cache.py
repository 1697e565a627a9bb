"""The CUDA-graph cache and its three users on a CPU, with a stand-in for the capture itself."""

import contextlib
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import timm.models
import torch
from tiny import tiny_sam
from tiny_vits import answer, hf_model, lively

import freesam
from freesam.errors import FallbackWarning
from freesam.kernels import dispatch
from freesam.kernels.cpu import Cpu
from freesam.layers import graph
from freesam.layers.block import FusedBlock
from freesam.layers.capture import BrokenCapture
from freesam.models.decoder import runner
from freesam.models.decoder.prompts import Prompts
from freesam.models.sam.convert import convert_sam
from freesam.models.sam.decoding import decode
from freesam.optimization.stack import OptimizedLayers


class EagerGraph:
    """Like a real one, it reads fixed inputs and rewrites fixed outputs."""

    def __init__(self, function, *examples):
        self.function, self.inputs = function, [example.clone() for example in examples]
        self.outputs, self.replays, self.waited = function(*self.inputs), 0, False
        self._lock = threading.Lock()

    def turn(self):
        return self._lock

    def replay(self):
        assert self._lock.locked()
        self.replays += 1
        for output, result in zip(self.outputs, self.function(*self.inputs), strict=True):
            output.copy_(result)

    def wait(self):
        self.waited = True


@pytest.fixture
def captured(monkeypatch):
    """The graphs, in the order of their capture."""
    graphs = []
    monkeypatch.setattr(graph, "Graph", lambda *args: graphs.append(EagerGraph(*args)) or graphs[-1])
    monkeypatch.setattr(graph, "_broken", threading.Event())
    for module in (graph, runner):
        monkeypatch.setattr(module, "can_replay", lambda device: True)
    return graphs


@contextlib.contextmanager
def without_graphs():
    with mock.patch.object(graph, "can_replay", lambda device: False):
        yield


def double(x):
    return (2 * x,)


def test_the_oldest_graph_makes_room_once_the_gpu_is_done_with_it(captured):
    cache = graph.GraphCache(2)
    for key in "abac":
        assert cache.capture(key, double, torch.ones(1)) is cache.graphs[key]
    assert list(cache.graphs) == ["b", "c"]
    assert [one.waited for one in captured] == [True, False, False]


def test_threads_share_one_capture(captured):
    cache = graph.GraphCache(1)
    with ThreadPoolExecutor(8) as pool:
        found = set(pool.map(lambda _: cache.capture("key", double, torch.ones(1)), range(32)))
    assert found == set(captured) and len(captured) == 1


def test_one_broken_capture_is_the_last_but_running_out_of_memory_is_not(captured, monkeypatch):
    errors = torch.OutOfMemoryError(), BrokenCapture("operation not permitted when stream is capturing")
    monkeypatch.setattr(graph, "Graph", mock.Mock(side_effect=errors))
    with pytest.raises(torch.OutOfMemoryError):
        graph.GraphCache(1).capture("key", double)
    with pytest.warns(FallbackWarning, match="not permitted"):
        assert graph.GraphCache(1).capture("key", double) is None
    with warnings.catch_warnings(action="error"):
        assert graph.GraphCache(1).capture("key", double) is None
    assert graph.Graph.call_count == 2


@pytest.fixture
def sam():
    return convert_sam(tiny_sam(), precision="int8", device=torch.device("cpu"))


def assert_as_without_graphs(module, x):
    got = module(x)
    with without_graphs():
        assert torch.equal(got, module(x))
    return got


def test_the_encoder_replays_one_graph_for_each_image_until_a_weight_changes(captured, sam):
    encoder, x = sam.image_encoder, torch.randn(3, 3, 128, 128)
    first = assert_as_without_graphs(encoder, x)
    kept = first.clone()
    assert_as_without_graphs(encoder, x[2:])
    assert [one.replays for one in captured] == [4] and torch.equal(first, kept)
    encoder.blocks[0].norm1.bias.add_(1)
    assert not torch.equal(assert_as_without_graphs(encoder, x), first)
    encoder(x)
    assert len(captured) == 2


def test_a_hook_fires_in_place_of_the_graph(captured, sam):
    encoder, x, seen = sam.image_encoder, torch.randn(2, 3, 128, 128), []
    with encoder.blocks[0].register_forward_hook(lambda module, args, y: seen.append(len(y))):
        with pytest.warns(FallbackWarning, match="forward hook"):
            encoder(x)
        assert seen == [2] and not captured
    encoder(x)
    assert len(captured) == 1


def test_graphs_can_be_switched_off_also_after_one_went_stale(captured, sam, monkeypatch):
    encoder, x = sam.image_encoder, torch.randn(1, 3, 128, 128)
    encoder(x)
    monkeypatch.setenv("FREESAM_CUDA_GRAPHS", "off")
    encoder.blocks[0].norm1.bias.add_(1)
    for _ in range(2):
        assert_as_without_graphs(encoder, x)
    assert [one.replays for one in captured] == [2]


def test_timms_blocks_get_a_graph_for_the_first_four_shapes_that_repeat(captured):
    vit = timm.models.VisionTransformer(img_size=32, patch_size=8, embed_dim=64, depth=1, num_heads=1)
    blocks = freesam.optimize(vit).blocks
    for batch in (1, 2, 1):
        blocks(torch.randn(batch, 17, 64))
    assert not captured
    for batch in (2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 2):
        assert_as_without_graphs(blocks, torch.randn(batch, 17, 64))
        blocks(torch.randn(batch, 17, 64))
    assert [one.inputs[0].shape[1] for one in captured] == [2, 3, 4, 5]


def test_weights_that_keep_changing_are_not_captured_at_every_call(captured):
    vit = timm.models.VisionTransformer(img_size=32, patch_size=8, embed_dim=64, depth=1, num_heads=1)
    blocks, x = freesam.optimize(vit).blocks, torch.randn(1, 17, 64)
    for _ in range(9):
        blocks[0].norm1.bias.add_(1)
        blocks(x)
    assert len(captured) == 3


def test_the_decoder_shares_a_graph_among_batches_of_about_one_size(captured, sam):
    features, boxes = torch.randn(1, 32, 8, 8), torch.rand(17, 4) * 128
    wanted = decode(sam, features, Prompts(boxes=boxes), True)
    with dispatch.using(type("PassedOff", (Cpu,), {"uses_triton": True})()):
        results = [decode(sam, features, Prompts(boxes=boxes[-count:]), True) for count in (3, 4, 1, 3, 17)]
    assert [(len(one.inputs[0]), one.replays) for one in captured] == [(4, 3), (1, 1)]
    for result in results:
        for got, whole in zip(result, wanted, strict=True):
            torch.testing.assert_close(got, whole[-len(got) :], atol=1e-5, rtol=1e-4)


@pytest.fixture(params=["transformers", "timm"])
def dinov3(request):
    """Its own code loops over its blocks, and gives them rotary tables."""
    if request.param == "timm":
        sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 128, "depth": 2, "num_heads": 2}
        return freesam.optimize(lively(timm.create_model("vit_small_patch16_dinov3", **sizes)).cpu())
    return freesam.optimize(hf_model("DINOv3ViTModel", intermediate_size=64).cpu())


@torch.no_grad()
def test_a_list_of_blocks_gets_one_graph_that_reads_each_calls_rotary_tables(captured, dinov3):
    blocks = [block for block in dinov3.modules() if isinstance(block, FusedBlock)]
    for size in [(32, 16), (32, 16), (16, 32)]:  # as many tokens, at other positions
        x, seen = torch.randn(2, 3, *size), []
        got = answer(dinov3, x)
        with blocks[0].register_forward_hook(lambda module, args, y, seen=seen: seen.append(y)):
            assert torch.equal(got, answer(dinov3, x)) and len(seen) == 1
    assert [one.replays for one in captured] == [2]


@torch.no_grad()
def test_hidden_states_and_any_other_loop_still_see_each_block(captured, dinov3):
    x = torch.randn(1, 3, 32, 32)
    for _ in range(3):
        if isinstance(dinov3, timm.models.Eva):
            assert len(dinov3.forward_intermediates(x, intermediates_only=True)) == 2
        else:
            assert len(dinov3(x, output_hidden_states=True).hidden_states) == 3
    assert not captured
    for _ in range(2):
        dinov3(x)
    with pytest.raises(RuntimeError):
        dinov3(x[:, :2])  # fails before its loop
    [blocks] = [module for module in dinov3.modules() if isinstance(module, OptimizedLayers)]
    assert len(captured) == 1 and list(blocks) == [blocks[0], blocks[1]]
