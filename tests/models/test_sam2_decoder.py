"""SAM 2's decoder on our kernels against its torch modules, which tests/sam2 holds to Meta's."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from kernel_cases import DEVICE, backend, on_gpu
from tiny_sam2 import TINY, tiny_sam2

from freesam.errors import FallbackWarning
from freesam.kernels import dispatch
from freesam.kernels.backend import Backend
from freesam.models.decoder import network
from freesam.models.decoder.prompts import Prompts
from freesam.models.sam.decoding import decode
from freesam.models.sam2.segmenter import Sam2Segmenter
from freesam.models.segmenter import Embedding

pytestmark = pytest.mark.filterwarnings(
    "error::freesam.errors.FallbackWarning", "ignore:the Hopper kernels need"
)
REAL_SIZE = {"image_size": 1024, "channels": 256}


@pytest.fixture(autouse=True)
def no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def case(device, batch, points=None, box=False, masks=0, **shape):
    """A model, an embedding's levels and prompts."""
    model, generator = tiny_sam2(replace(TINY, **shape)).to(device), torch.Generator().manual_seed(0)
    side = model.image_size
    levels = [torch.randn(1, *shape, generator=generator) for shape in Sam2Segmenter(model).level_shapes()]
    prompts = Prompts(
        None if points is None else side * torch.rand(batch, points, 2, generator=generator),
        None if points is None else torch.randint(-1, 5, (batch, points), generator=generator),
        side * torch.rand(batch, 4, generator=generator) if box else None,
        4 * torch.randn(masks, 1, side // 4, side // 4, generator=generator) if masks else None,
    )
    return model, [level.to(device) for level in levels], prompts


@torch.no_grad()
def assert_modules(model, levels, prompts, multimask):
    results = decode(model, levels[0], prompts, multimask, skips=levels[1:])
    own = model.run_decoder(levels[0], levels[1:], prompts.with_boxes_as_points(), multimask)
    for got, wanted in zip(results, own, strict=True):
        assert (got.shape, got.dtype, got.device) == (wanted.shape, wanted.dtype, wanted.device)
        assert (got - wanted).abs().max() <= 1e-4 * wanted.abs().max()
    return results


@pytest.mark.parametrize(
    ("kernels", "size", "points", "box", "masks"),
    [("cuda", 160, 1, False, 0), ("cuda", 32, None, True, 1), ("reference", 96, 4, True, 0)],
)
def test_the_kernels(kernels, size, points, box, masks):
    with dispatch.using(backend(kernels)):
        assert_modules(*case(DEVICE, 1, points, box, masks, image_size=size), multimask=not box)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "points", "box", "masks"),
    [(1, 1, False, 0), (3, None, True, 1), (5, 1, True, 5), (140, 1, False, 0), (2, 57, False, 0)],
)
def test_at_the_real_size(batch, points, box, masks):
    model, levels, prompts = case("cuda", batch, points, box, masks, **REAL_SIZE)
    for multimask in (True, False, True):
        assert_modules(model, levels, prompts, multimask)
        levels = [level.flip(2) for level in levels]  # a graph must read the new ones


@pytest.mark.parametrize("device", ["cpu", on_gpu("cuda")])
def test_a_prompt_is_bit_for_bit_the_same_in_any_batch(device):
    shape = REAL_SIZE if device == "cuda" else {}
    model, (features, *skips), prompts = case(device, 20, box=True, masks=20, **shape)
    whole = decode(model, features, prompts, False, skips=skips)
    for size in (1, 3):
        parts = [decode(model, features, part, False, skips=skips) for part in prompts.split(size)]
        assert all(map(torch.equal, map(torch.cat, zip(*parts, strict=True)), whole))


class Batching(Backend):
    """The reference's kernels, given batches as Triton's are. Their sums do depend on the batch."""

    uses_triton = True


@pytest.mark.parametrize("device", ["cpu", on_gpu("cuda")])
def test_images_share_passes_and_keep_their_results(device):
    shape, limits = (REAL_SIZE, {"rtol": 0, "atol": 0}) if device == "cuda" else ({}, {})
    model, levels, _ = case(device, 1, **shape)
    prompts = [case("cpu", *size, True, **shape)[2] for size in [(3, 1), (9, 12), (50, 1), (20, 1), (1, 12)]]
    embeddings = [Embedding([level.roll(n, 1) for level in levels], None) for n in range(len(prompts))]
    with dispatch.using(backend("cuda") if device == "cuda" else Batching()):
        with mock.patch.object(network, "run", wraps=network.run) as run:
            together = Sam2Segmenter(model).decode(embeddings, prompts, False)
        assert [call.args[6] for call in run.call_args_list if call.args[6:]] == [[3, 50], [20], [9, 1]]
        for embedding, own, got in zip(embeddings, prompts, together, strict=True):
            torch.testing.assert_close(
                [got], Sam2Segmenter(model).decode([embedding], [own], False), **limits
            )


@pytest.mark.parametrize("device", ["cpu", on_gpu("cuda")])
def test_the_stability_settings_are_followed(device):
    model, levels, prompts = case(device, 2, 1, **(REAL_SIZE if device == "cuda" else {}))
    decoder, best = model.sam_mask_decoder, assert_modules(model, levels, prompts, True)[1].amax(1)

    def falls_back():
        return torch.equal(assert_modules(model, levels, prompts, False)[1][:, 0], best)

    decoder.dynamic_multimask_stability_thresh = 1.01
    assert falls_back()
    decoder.train()
    assert not falls_back()
    decoder.eval().dynamic_multimask_stability_thresh = 0
    assert not falls_back()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 40])
def test_the_stability_fallback_does_not_wait_for_the_gpu(batch):
    model, (features, *skips), prompts = case("cuda", batch, 1, **REAL_SIZE)
    prompts = Prompts(prompts.points.cuda(), prompts.labels.cuda())
    wanted = decode(model, features, prompts, False, skips=skips)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = decode(model, features, prompts, False, skips=skips)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, got, wanted))


def test_too_many_points_on_a_gpu_go_to_the_modules_and_say_so():
    with dispatch.using(backend("cuda")), pytest.warns(FallbackWarning, match="more than 57 points"):
        assert_modules(*case(DEVICE, 1, 58), True)
