"""The swapped encoder as a whole, against the stock one that it was made from."""

import copy
import pickle

import pytest
import torch
from kernel_cases import DEVICE, assert_near, backend
from segment_anything.modeling import ImageEncoderViT, Sam
from tiny import tiny_sam

from freesam.errors import FallbackWarning, FreesamError
from freesam.kernels import dispatch
from freesam.models.sam.convert import convert_sam

ERROR = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1.5e-2, "int8": 1.2e-2}


def converted(precision="int8", device=DEVICE, **overrides):
    return convert_sam(tiny_sam(**overrides), precision=precision, device=torch.device(device))


def images(count=2, size=128):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(1)).to(DEVICE)


@torch.no_grad()
def stock_embedding(x, sam=None, **overrides):
    return (sam or tiny_sam(**overrides)).image_encoder(x.cpu()).to(x.device)


@pytest.mark.parametrize("precision", ERROR)
@pytest.mark.parametrize(
    "overrides", [{}, {"embed_dim": 80, "num_heads": 1, "use_abs_pos": False, "qkv_bias": False}]
)
def test_matches_stock(precision, overrides):
    sam, x = converted(precision, **overrides), images()
    got = sam.image_encoder(x)
    assert isinstance(sam, Sam) and isinstance(sam.image_encoder, ImageEncoderViT)
    assert got.dtype == torch.float32 and got.is_contiguous()
    assert_near(got, stock_embedding(x, **overrides), ERROR[precision])


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("name", ["cuda", "aten", "reference"])
def test_matches_stock_on_other_backends(name, precision):
    sam, x = converted(precision), images(1)
    with dispatch.using(backend(name)):
        assert_near(sam.image_encoder(x), stock_embedding(x), ERROR[precision])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_matches_stock_at_full_size(precision):
    shape = {"img_size": 1024, "embed_dim": 1280, "num_heads": 16, "window_size": 14, "out_chans": 256}
    x = images(1, 1024)
    got = converted(precision, **shape).image_encoder(x)
    assert_near(got, stock_embedding(x, **shape), ERROR[precision])


def test_outlier_channels_are_kept():
    def with_outliers():
        sam = tiny_sam()
        for block in sam.image_encoder.blocks:
            for norm, layer in [(block.norm1, block.attn.qkv), (block.norm2, block.mlp.lin1)]:
                norm.weight.data[::40] *= 100
                layer.weight.data[:, ::40] /= 100
        return sam

    x = images()
    got = convert_sam(with_outliers(), precision="int8", device=DEVICE).image_encoder(x)
    assert_near(got, stock_embedding(x, with_outliers()), ERROR["int8"])


def test_the_swap_shows():
    text = str(converted())
    assert text.count("Int8Linear") == 8 and text.count("FusedAttention") == 2


def test_results_do_not_depend_on_the_batch_and_are_not_overwritten():
    encoder, x = converted().image_encoder, images(3)
    alone = [encoder(one[None]) for one in x]
    assert torch.equal(encoder(x), torch.cat(alone))
    assert encoder(x[:0]).shape == (0, 32, 8, 8)


def test_casts_change_nothing():
    sam, x = converted(), images(1)
    before, state = sam.image_encoder(x), copy.deepcopy(sam.state_dict())
    sam.half().to(torch.bfloat16).double().image_encoder.half()
    torch.testing.assert_close(sam.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(sam.image_encoder(x), before)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda sam: pickle.loads(pickle.dumps(sam)), lambda sam: sam.cpu().to(DEVICE)]
)
def test_copies_and_moves_work(clone):
    sam, x = converted(), images(1)
    before = sam.image_encoder(x)
    assert torch.equal(clone(sam).image_encoder(x), before)


def test_new_weights_take_effect():
    sam, other, x = converted(), converted(seed=1), images(1)
    sam.image_encoder(x)
    sam.load_state_dict(other.state_dict())
    assert torch.equal(sam.image_encoder(x), other.image_encoder(x))
    before = sam.image_encoder(x)
    sam.image_encoder.blocks[0].attn.rel_pos_h.mul_(-5)
    assert not torch.equal(sam.image_encoder(x), before)


def test_inference_mode_and_autocast_change_nothing():
    with torch.inference_mode():
        sam, x = converted(), images(1)
        first = sam.image_encoder(x)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert torch.equal(sam.image_encoder(x), first)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_hook_does_not_change_the_embedding_on_a_cpu(threads):
    encoder, x, usual = converted(device="cpu").image_encoder, images().cpu(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        alone = encoder(x)
        with encoder.blocks[1].register_forward_hook(lambda *args: None):  # the batch now runs as a whole
            assert torch.equal(encoder(x), alone)
    finally:
        torch.set_num_threads(usual)


def test_a_hook_fires(recwarn):
    encoder, x, seen = converted().image_encoder, images(), []
    before = encoder(x)
    with encoder.blocks[1].register_forward_hook(lambda module, args, output: seen.append(output.shape)):
        assert_near(encoder(x), before, 1e-3)
    assert seen == [(2, 8, 8, 128)]
    assert any(w.category is FallbackWarning and "hook" in str(w.message) for w in recwarn) == x.is_cuda


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(1, 3, 64, 64), "B x 3 x 128 x 128"),
        (torch.zeros(3, 128, 128), "B x 3 x 128 x 128"),
        (torch.zeros(1, 3, 128, 128, dtype=torch.uint8), "uint8"),
        (torch.zeros(1, 3, 128, 128, device="meta"), "on meta"),
        (torch.zeros(1, 3, 128, 128, requires_grad=True), "gradient"),
    ],
)
def test_bad_input_is_named(x, message):
    with pytest.raises(FreesamError, match=message):
        converted(device="cpu").image_encoder(x)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("held", "given"), [("int8", "fp32"), ("fp32", "int8")])
def test_a_state_dict_of_another_kind_is_refused_and_nothing_is_lost(held, given, strict):
    sam = converted(held)
    before = copy.deepcopy(sam.state_dict())
    with pytest.raises(FreesamError, match=r"qkv\.weight is torch\.\w+ in the state dict"):
        sam.load_state_dict(converted(given, seed=1).state_dict(), strict=strict)
    torch.testing.assert_close(sam.state_dict(), before, atol=0, rtol=0)


def test_a_changed_image_size_is_refused():
    encoder = converted().image_encoder
    encoder.img_size = 64
    with pytest.raises(FreesamError, match="built for 128 pixels"):
        encoder(images(1, 64))


def test_the_neck_can_be_sliced():
    x = torch.randn(1, 128, 8, 8)
    assert torch.equal(
        converted(device="cpu").image_encoder.neck[:2](x), tiny_sam().image_encoder.neck[:2](x)
    )
