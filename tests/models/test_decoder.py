"""Our decoder against segment-anything's, on the same weights and the same embedding."""

import copy
import functools
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import DEVICE, backend, on_gpu
from tiny import tiny_sam

from freesam.errors import FallbackWarning, FreesamError
from freesam.kernels import dispatch
from freesam.kernels.cpu.native import library
from freesam.kernels.mask_frame import Frame
from freesam.kernels.recording import Plan
from freesam.models.decoder.prompts import Prompts
from freesam.models.family import segmenter_of
from freesam.models.sam.convert import convert_sam
from freesam.models.sam.decoding import decode
from freesam.models.segmenter import Embedding
from freesam.segmentation import automatic
from freesam.segmentation.settings import AutomaticSettings

pytestmark = pytest.mark.filterwarnings(
    "error::freesam.errors.FallbackWarning", "ignore:the Hopper kernels need"
)
REAL_SIZE = {"img_size": 1024, "out_chans": 256, "depth": 0, "global_attn_indexes": ()}


def model(device="cpu", **overrides):
    """Stock starts with norms that do nothing and attention that is nearly flat, which would hide faults."""
    sam = tiny_sam(**overrides)
    generator = torch.Generator().manual_seed(1)
    for name, parameter in sam.mask_decoder.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
        elif "q_proj" in name or "k_proj" in name:
            parameter.data *= 2
    encoder = sam.prompt_encoder
    features = torch.randn(1, encoder.embed_dim, *encoder.image_embedding_size, generator=generator)
    return sam.to(device), features.to(device)


def random_prompts(sam, batch, points=None, box=False, masks=0, seed=0):
    generator, side = torch.Generator().manual_seed(seed), sam.image_encoder.img_size
    parts = [
        None if points is None else side * torch.rand(batch, points, 2, generator=generator),
        None if points is None else torch.randint(-1, 3, (batch, points), generator=generator),
        side * torch.rand(batch, 4, generator=generator) if box else None,
        4 * torch.randn(masks, 1, side // 4, side // 4, generator=generator) if masks else None,
    ]
    return Prompts(*(None if part is None else part.to(sam.device) for part in parts))


@torch.no_grad()
def stock(sam, features, prompts, multimask):
    points = None if prompts.points is None else prompts[:2]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        sparse, dense = sam.prompt_encoder(points, prompts.boxes, prompts.masks)
        return sam.mask_decoder(features, sam.prompt_encoder.get_dense_pe(), sparse, dense, multimask)


def assert_stocks(sam, features, prompts, multimask=True):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        results = decode(sam, features, prompts, multimask)
    for got, wanted in zip(results, stock(sam, features, prompts, multimask), strict=True):
        assert (got.shape, got.dtype, got.device) == (wanted.shape, wanted.dtype, wanted.device)
        assert (got - wanted).abs().max() <= 1e-4 * wanted.abs().max()  # TF32 is ten times further off


@settings(max_examples=20)
@given(st.integers(1, 3), st.none() | st.integers(0, 70), st.booleans(), st.integers(0, 2), st.booleans())
def test_any_prompt_decodes_as_stock_does(batch, points, box, masks, multimask):
    sam, features = model()
    assert_stocks(
        sam, features, random_prompts(sam, batch, points, box, min(masks * batch, batch)), multimask
    )


@pytest.mark.parametrize(
    ("size", "batch", "points", "box", "masks"), [(208, 1, 3, False, 0), (48, 2, None, True, 2)]
)
def test_the_triton_kernels(size, batch, points, box, masks):
    pytest.importorskip("triton")
    sam, features = model(DEVICE, img_size=size)
    with dispatch.using(backend("cuda")):
        assert_stocks(sam, features, random_prompts(sam, batch, points, box, masks), multimask=not box)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "points", "box", "masks"),
    [
        (1, 1, False, 0),
        (3, None, True, 1),
        (5, 1, True, 5),
        (140, 1, False, 0),
        (2, 9, True, 0),
        (3, 58, False, 0),
    ],
)
def test_at_the_real_size(batch, points, box, masks):
    sam, features = model("cuda", **REAL_SIZE)
    for multimask in (True, False):
        assert_stocks(
            sam, features, random_prompts(sam, batch, points, box, masks, int(multimask)), multimask
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("points", "masks"), [(1, 0), (5, 20)])
def test_a_large_batch_repeats_a_plan_that_follows_the_weights(points, masks):
    sam, features = model("cuda", **REAL_SIZE)
    prompts, layer = (
        random_prompts(sam, 20, points, masks=masks),
        sam.mask_decoder.transformer.layers[1].mlp.lin1,
    )
    with mock.patch.object(Plan, "run", autospec=True, side_effect=Plan.run) as run:
        first, *others = (decode(sam, features, prompts, True) for _ in range(3))
        torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)
        layer.weight.data.mul_(2)
        assert_stocks(sam, -features, random_prompts(sam, 20, points, masks=masks, seed=1))
        layer.weight = torch.nn.Parameter(-layer.weight)
        assert_stocks(sam, features, prompts)
    assert run.call_count == 3


@pytest.fixture(params=["cpu", on_gpu("cuda")])
def case(request):
    return model(request.param, **(REAL_SIZE if request.param == "cuda" else {}))


def test_a_prompt_is_bit_for_bit_the_same_in_any_batch_and_thread(case):
    sam, features = case
    boxes = random_prompts(sam, 20, box=True).boxes
    whole = decode(sam, features, Prompts(boxes=boxes), True)

    def part(start):
        with torch.inference_mode(start % 2 == 0):
            return decode(sam, features, Prompts(boxes=boxes[start : start + 1 + start % 3].cpu()), True)

    with ThreadPoolExecutor(8) as pool:
        for start, results in enumerate(list(pool.map(part, range(16)))):
            for got, wanted in zip(results, whole, strict=True):
                assert torch.equal(got, wanted[start : start + len(got)])


def test_points_are_filtered_on_their_scores(case):
    sam, features = case
    size = (sam.image_encoder.img_size,) * 2
    points = random_prompts(sam, 9, points=1).points
    logits, scores = decode(sam, features, Prompts(points, torch.ones_like(points[..., 0])), True)
    grid, embedding = (
        points[:, 0].cpu().double().numpy() / size[0],
        Embedding((features,), Frame(size[0], size, size)),
    )

    def passing(least):
        settings = AutomaticSettings([grid], pred_iou_thresh=least, stability_score_thresh=0)
        crop = automatic.Crop([0, 0, *size], size, embedding, grid)
        return list(automatic._candidates(segmenter_of(sam), crop, settings, lambda: None))

    floor = float(scores.amax(1).median())
    [(kept_logits, _, kept)], rows = passing(floor), (scores > floor).nonzero()[:, 0]
    assert kept.points.tolist() == points[rows, 0].tolist() and floor > 0 < len(rows) < 27
    assert torch.equal(kept_logits, logits[scores > floor])
    assert kept.scores.tolist() == scores[scores > floor].tolist()
    assert len(passing(0)[0][0]) == 27 and not passing(1e9)


def test_changed_weights_and_embeddings_are_followed(case):
    sam, features = case
    prompts, decoder = random_prompts(sam, 1, points=1), sam.mask_decoder
    for change in (
        lambda: None,
        lambda: features.mul_(0.5),
        lambda: decoder.output_upscaling[0].weight.data.mul_(-1),  # torch does not count this as a write
        lambda: setattr(decoder, "iou_token", torch.nn.Embedding(1, features.shape[1]).to(sam.device)),
        lambda: sam.prompt_encoder.pe_layer.positional_encoding_gaussian_matrix.mul_(2),
    ):
        change()
        assert_stocks(sam, features, prompts)


def test_too_many_points_on_a_gpu_go_to_stock_and_say_so():
    pytest.importorskip("triton")
    sam, features = model(DEVICE)
    kernels = backend("cuda")
    with dispatch.using(kernels), pytest.warns(FallbackWarning, match="more than 58 points"):
        assert_stocks(sam, features, random_prompts(sam, 1, points=59))


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda part: part.mlp.register_forward_hook(lambda module, x, y: -y), "hook"),
        (lambda part: setattr(part.mlp, "forward", torch.sin), "replaced method"),
        (lambda part: setattr(part.self_attn, "q_proj", Doubled(32, 32)), "Doubled"),
        (lambda part: setattr(part.mlp, "act", torch.nn.GELU()), "differ from the released"),
        (
            lambda part: setattr(part.self_attn, "q_proj", torch.nn.Linear(32, 32, False)),
            "differ from the released",
        ),
    ],
)
def test_a_customised_decoder_is_run_as_it_is_and_says_so(change, cause):
    sam, features = model(DEVICE)
    prompts = random_prompts(sam, 2, box=True)
    assert_stocks(sam, features, prompts)
    change(sam.mask_decoder.transformer.layers[1])
    sam.to(DEVICE)
    with pytest.warns(FallbackWarning, match=cause):
        assert_stocks(sam, features, prompts)


def test_autocast_does_not_reach_the_decoder(case):
    sam, features = case
    prompts = random_prompts(sam, 1, points=1, masks=1)
    wanted = decode(sam, features, prompts, True)[0]
    with torch.autocast(sam.device.type, torch.bfloat16):
        assert torch.equal(decode(sam, features, prompts, True)[0], wanted)


def test_a_used_model_can_be_copied_and_pickled():
    sam, features = model()
    sam = convert_sam(sam, precision="fp32", device=torch.device(DEVICE))
    prompts = random_prompts(sam, 1, box=True)
    wanted = decode(sam, features, prompts, False)[0]
    for other in (copy.deepcopy(sam), pickle.loads(pickle.dumps(sam))):
        assert torch.equal(decode(other, features, prompts, False)[0], wanted)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (Prompts(torch.ones(2, 2), torch.ones(2)), r"\(B, N, 2\)"),
        (Prompts(torch.ones(1, 2, 2)), r"point_labels must have shape \(1, 2\)"),
        (Prompts(torch.ones(1, 2, 2), torch.ones(1, 2), torch.ones(3, 4)), "one for each prompt"),
        (Prompts(boxes=torch.ones(2, 4), masks=torch.ones(3, 1, 32, 32)), "of 2 and mask_input a batch of 3"),
        (Prompts(boxes=torch.ones(2, 4), masks=torch.ones(2, 1, 16, 32)), r"\(2, 1, 32, 32\)"),
        (Prompts(boxes=[[0, 0, 1, 1]]), "not list"),
    ],
)
def test_a_bad_batch_is_named(prompts, message):
    sam, features = model()
    with pytest.raises(FreesamError, match=message):
        decode(sam, features, prompts, True)


def test_an_embedding_of_another_shape_is_named():
    sam, features = model()
    with pytest.raises(FreesamError, match=r"\(1, 32, 8, 8\), not \(1, 32, 8, 4\)"):
        decode(sam, features[..., :4], Prompts(), True)


def test_shapes_that_stock_broadcasts():
    sam, features = model()
    prompts = random_prompts(sam, 1, points=2, box=True, masks=3)
    assert_stocks(sam, features, prompts)
    assert torch.equal(decode(sam, features[0], prompts, True)[0], decode(sam, features, prompts, True)[0])


def test_another_grid_and_a_patched_class_are_followed(monkeypatch):
    sam, features = model()
    prompts, kind = random_prompts(sam, 1, box=True), type(sam.mask_decoder)
    assert_stocks(sam, features, prompts)
    sam.prompt_encoder.image_embedding_size, features = (4, 4), features[..., :4, :4]
    assert_stocks(sam, features, prompts)
    original = kind.predict_masks
    negated = functools.wraps(original)(lambda *args, **named: [-x for x in original(*args, **named)])
    monkeypatch.setattr(kind, "predict_masks", negated)
    with pytest.warns(FallbackWarning, match="replaced method"):
        assert_stocks(sam, features, prompts)


@pytest.mark.parametrize("overrides", [{}, REAL_SIZE])
def test_a_cpu_gives_the_same_bits_on_any_number_of_threads(overrides):
    if library.current() is None:
        pytest.skip("needs the native library")
    (sam, features), before, results = model(**overrides), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(decode(copy.deepcopy(sam), features, random_prompts(sam, 1, 3, True), True))
    finally:
        torch.set_num_threads(before)
    assert all(all(map(torch.equal, result, results[0])) for result in results)


@pytest.mark.gpu
def test_no_click_compiles_a_kernel_after_the_first(monkeypatch):
    import triton

    sam, features = model("cuda", **REAL_SIZE | {"img_size": 416})  # a size that no other test compiles for
    decode(sam, features, random_prompts(sam, 1, points=1), True)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for points, masks, batch in itertools.product((1, 3, 11, 27, 58), (0, 1), (1, 20)):
        decode(sam, features, random_prompts(sam, batch, points, masks=masks), multimask_output=points == 1)
    assert compiled == []
