"""Repeating a function's launches from a record."""

import re
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from contract_cases import rel_inputs, seed, spread  # noqa: F401
from kernel_cases import DEVICE
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

import freesam.freesam as freesam
from freesam import FreesamError
from freesam.kernels import checks, dispatch, ops, plans, recording
from freesam.kernels.cuda import Portable
from freesam.kernels.cuda.flash import one_hot_places
from freesam.kernels.decoder_operands import Affine
from freesam.kernels.precompile import Launch, is_noting, noting

POSITIONS = {"q": 0, "k": 1, "v": 2, "out": 3, "lse": 4, "by_row": 5, "by_column": 6, "one_hot": 7}


class Launcher:
    """As Triton's from 3.7 on: it adds arguments for `launch`, and puts the kernel's in a tuple."""

    def __init__(self, name, calls):
        def launch(x, y, z, stream, function, added, metadata, at):
            assert (stream, function, added, metadata) == (7, "function", "added", "metadata")
            calls.append(SimpleNamespace(name=name, grid=(x, y, z), at=at))

        self.launch = launch

    def __call__(self, x, y, z, stream, function, metadata, *rest):
        assert rest[:3] == (None,) * 3
        self.launch(x, y, z, stream, function, "added", metadata, rest[3:])


@pytest.fixture
def launched(monkeypatch):
    """What the compiled kernels would be given: (name, grid, arguments)."""
    calls = []

    def build(launch):
        run = Launcher(launch.kernel.__name__, calls)
        return SimpleNamespace(run=run, function="function", packed_metadata="metadata")

    monkeypatch.setattr(Launch, "build", build)
    monkeypatch.setattr(recording, "_stream_of", lambda device: lambda: 7)
    return calls


def addresses_of(operands):
    return [x.data_ptr() for x in operands]


def attend(q, k, v, by_row, by_column, scale=0.5):
    return Portable.attention(q, k, v, scale, bias=(by_row, by_column))[:1]


def test_a_plan_launches_on_the_new_operands_and_on_memory_of_its_own(launched):
    old, new = (rel_inputs(2, 3, (4, 5), 16, torch.float32, "cpu") for _ in range(2))
    (out,) = recording.record(attend, (old[0], old[0], old[0], *old[3:])).run(addresses_of(new))
    transposing, attending = launched
    addresses = {name: attending.at[position] for name, position in POSITIONS.items()}
    scratch = addresses.pop("k"), addresses.pop("lse")
    wanted = dict(zip(("q", "v", "by_row", "by_column", "out"), (new[0], *new[2:], out), strict=True))
    assert addresses == {name: x.data_ptr() for name, x in wanted.items()} | {"one_hot": None}
    assert transposing.at[:2] == (new[1].data_ptr(), scratch[0])
    assert scratch[1] - scratch[0] == 4 * 2 * 3 * 16 * 32  # the transposed keys come first, in rows of 32
    assert (out.shape, out.dtype) == (new[0].shape, new[0].dtype)


def test_a_plan_keeps_the_constants_the_grid_and_the_layout_of_the_result(launched):
    q, *others = rel_inputs(2, 3, (4, 5), 16, torch.float16, "cpu")
    operands, direct = (q.transpose(1, 2).contiguous().transpose(1, 2), *others), []
    with noting(direct.append):
        (wanted,) = attend(*operands)
    (out,) = recording.record(attend, operands).run(addresses_of(operands))
    (launch,), (repeated,) = direct, launched
    assert out.stride() == wanted.stride() and repeated.grid == (*launch.grid, 1)
    assert repeated.at[POSITIONS["one_hot"]] is launch.arguments[POSITIONS["one_hot"]] is not None
    named = [launch.constants[name] for name in launch.kernel.arg_names[len(launch.arguments) :]]
    assert repeated.at[8:] == (*launch.arguments[8:], *named)


def test_the_scratch_block_holds_every_small_tensor_and_lives_until_the_last_launch(launched, monkeypatch):
    made, alive = [], []

    def empty(shape, strides, dtype):
        x = torch.empty_strided(shape, strides, dtype=dtype)
        made.append((x.data_ptr(), x.nbytes, weakref.ref(x)))
        return x

    def call(launcher, *arguments):
        alive.append(made[0][2]() is not None)
        original(launcher, *arguments)

    original = Launcher.__call__
    monkeypatch.setattr(recording, "_allocator_of", lambda device: empty)
    monkeypatch.setattr(recording, "_unwrapped", lambda *given: given)
    monkeypatch.setattr(Launcher, "__call__", call)
    operands = rel_inputs(2, 3, (4, 5), 16, torch.float32, "cpu")
    recording.record(attend, operands).run(addresses_of(operands))
    (start, size, block), at = made[0], launched[1].at
    assert alive == [True, True] and block() is None
    assert at[POSITIONS["k"]] == start and at[POSITIONS["lse"]] + 4 * 2 * 3 * 20 <= start + size


@pytest.mark.parametrize("work", ["global_scratch_size", "profile_scratch_size", "gsan_enabled"])
@pytest.mark.parametrize(("value", "wrapped"), [(0, 0), (128, 2)])
def test_a_plan_skips_tritons_launcher_unless_that_has_work(work, value, wrapped, launched, monkeypatch):
    monkeypatch.setattr(Launcher, work, value, raising=False)
    operands = rel_inputs(1, 2, (4, 5), 16, torch.float32, "cpu")
    plan = recording.record(attend, operands)
    assert not launched
    with mock.patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__) as call:
        plan.run(addresses_of(operands))
    assert (call.call_count, len(launched)) == (wrapped, 2)
    assert launched[1].at[POSITIONS["q"]] == operands[0].data_ptr()


@pytest.mark.parametrize("changed", [0, 2, 3, "scale"])
def test_there_is_no_plan_if_torch_must_copy_an_operand(changed, launched):
    operands = rel_inputs(1, 2, (4, 5), 16, torch.float32, "cpu")
    given = [spread(x) if i == changed else x for i, x in enumerate(operands)]
    assert recording.record(lambda *x: attend(*x, -1.0 if changed == "scale" else 1.0), given) is None


def two_layers(x, weight, bias):
    """With tensors in tuples, and views that start within a buffer."""
    layer = Affine(weight, bias)
    _, second = Portable.project([x, x], [layer, layer])
    return Portable.project([second.flatten(0, 1)] * 2, [layer, layer])[1:]


@pytest.mark.parametrize("large", [384, 385])
def test_a_plan_follows_views_and_frees_large_tensors_early(large, launched, monkeypatch):
    monkeypatch.setattr(recording, "_LARGE", large)
    weight, bias, x = torch.ones(8, 8), torch.ones(8), torch.ones(2, 3, 8)
    plan = recording.record(partial(two_layers, weight=weight, bias=bias), [torch.ones(2, 3, 8)])
    (out,) = plan.run([x.data_ptr()])
    first, second = (call.at for call in launched)
    assert first[0] == (x.data_ptr(),) * 2 and first[1][1] is weight
    assert second[0] == (first[5] + x.nbytes,) * 2
    assert second[5] + out.nbytes == out.data_ptr() and out.shape == (6, 8)
    _, *after_each_launch = re.split(r"constant\d+\(.*, stream, ", plan.source)
    frees = [re.findall(r"del made(\d+)", text) for text in after_each_launch]
    assert frees == [[], ["1"] if large == 384 else []]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, layer: (Portable.project([x], [layer])[0], x),
        lambda x, layer: (Portable.project([x], [layer])[0].add_(1),),
        lambda x, layer: Portable.project([x.transpose(0, 1).flatten(0, 1)], [layer]),  # a copy
    ],
)
def test_there_is_no_plan_that_would_give_other_results(function, launched):
    layer = Affine(torch.ones(8, 8), torch.ones(8))
    assert recording.record(partial(function, layer=layer), [torch.ones(2, 3, 8)]) is None


@pytest.fixture
def planned(launched, monkeypatch):
    """A `Planned` that takes the CPU for its GPU. `calls` counts those that no plan has replaced."""
    state = SimpleNamespace(calls=0, gpu=0, backend="one")

    def function(*arguments):
        if is_noting():
            return attend(*arguments)
        state.calls += 1
        return ()

    for width in 4, 5:  # as the real function's first call would
        one_hot_places(width, torch.float16, torch.device("cpu"))
    monkeypatch.setattr(plans, "_is_on_current_gpu", lambda x: state.gpu == 0)
    for name in "_planned", "_planned_rel":  # or else they would keep plans with the fake launchers
        monkeypatch.setattr(getattr(freesam, name), "_plans", {})
        monkeypatch.setattr(getattr(freesam, name), "_seen", set())
    state.call = plans.Planned(function, lambda device: state.backend)
    return state


def test_each_layout_gets_a_plan_at_its_second_call(planned, launched):
    tall, wide = (rel_inputs(1, 2, grid, 16, torch.float16, "cpu") for grid in [(5, 4), (4, 5)])
    for _ in range(3):
        for q, _, _, *terms in tall, wide:
            planned.call((q, q, q, *terms), 0.5)
    assert planned.calls == 2 and len(launched) == 4
    assert launched[0].at[8:] == launched[2].at[8:] != launched[1].at[8:] == launched[3].at[8:]


def test_the_public_functions_get_plans(planned, launched):
    operands = rel_inputs(1, 2, (4, 5), 16, torch.float16, DEVICE)
    with dispatch.using(Portable()):
        for _ in range(3):
            freesam.flash_attn_rel(*operands)
            freesam.flash_attn(*operands[:3])
    assert len(launched) == 4


@pytest.mark.parametrize("layout", ["BHND", "BNHD"])
@pytest.mark.parametrize("return_lse", [False, True])
def test_flash_attn_checks_no_tensor_again_and_keeps_its_results_layouts(
    layout, return_lse, planned, launched
):
    q = torch.ones(2, 3, 5, 16, dtype=torch.float16, device=DEVICE)
    call = partial(freesam.flash_attn, q, q, q, layout=layout, return_lse=return_lse)
    with dispatch.using(Portable()):
        wanted, _ = call(), call()
        with mock.patch.object(checks, "tensors") as check:
            got = call()
    check.assert_not_called()
    assert len(launched) == 2
    layouts = [tree_map(lambda x: (x.shape, x.stride(), x.dtype), results) for results in (got, wanted)]
    assert layouts[0] == layouts[1]


UNLIKE = {
    "shape": lambda x: x[:, :1],
    "strides": lambda x: x.mT.contiguous().mT,
    "dtype": lambda x: x.bfloat16(),
    "device": lambda x: x.to("meta"),
    "alignment": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape),
    "negated view": lambda x: x._neg_view(),
    "lazy zeros": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
    "gradient": lambda x: x.clone().requires_grad_(),
    "sparse": lambda x: x.to_sparse(),
    "compressed": lambda x: x.fill_(1).to_sparse_csr(),
    "opaque": lambda x: x.float().to_mkldnn(),
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "subclass": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "array": lambda x: x.numpy(),
}


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse CSR)")
@pytest.mark.parametrize("position", range(5))
@pytest.mark.parametrize("change", UNLIKE)
def test_a_plan_runs_on_no_operand_that_is_unlike_its_own(change, position, planned, launched):
    operands = list(rel_inputs(1, 2, (4, 5), 16, torch.float16, "cpu"))
    for _ in range(2):
        planned.call(operands, 0.5)
    operands[position] = UNLIKE[change](operands[position])
    planned.call(operands, 0.5)
    assert (planned.calls, len(launched)) == (2, 1)


@pytest.mark.parametrize("position", range(5))
@pytest.mark.parametrize("change", ["negated view", "lazy zeros"])
def test_an_operand_that_torch_must_resolve_never_gets_a_plan(change, position, planned, launched):
    operands = list(rel_inputs(1, 2, (4, 5), 16, torch.float16, "cpu"))
    operands[position] = UNLIKE[change](operands[position])
    for _ in range(3):
        planned.call(operands, 0.5)
    assert (planned.calls, len(launched)) == (3, 0)


@pytest.mark.parametrize("change", ["option", "gpu", "backend", "gradients"])
def test_a_plan_runs_in_no_other_setting(change, planned, launched):
    operands = rel_inputs(1, 2, (4, 5), 16, torch.float16, "cpu")
    with torch.no_grad():
        for _ in range(2):
            planned.call(operands, 0.5)
    planned.gpu, planned.backend = int(change == "gpu"), "other" if change == "backend" else "one"
    with torch.set_grad_enabled(change == "gradients"):
        planned.call(operands, 0.25 if change == "option" else 0.5)
    assert (planned.calls, len(launched)) == (2, 1)


def test_a_function_remembers_a_limited_number_of_layouts(planned, launched, monkeypatch):
    monkeypatch.setattr(plans, "_LAYOUTS", 1)
    operands = rel_inputs(1, 2, (4, 5), 16, torch.float16, "cpu")
    for scale in 1.0, 2.0, 3.0, 3.0, 1.0:
        planned.call(operands, scale)
    assert (planned.calls, len(launched)) == (4, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("grid", [(14, 14), (64, 64)])
def test_repeated_calls_run_a_plan_and_give_the_operators_bits(dtype, grid):
    with mock.patch.object(recording.Plan, "run", autospec=True, side_effect=recording.Plan.run) as run:
        for _ in range(4):
            operands = rel_inputs(1, 2, grid, 64, dtype, "cuda")
            assert torch.equal(freesam.flash_attn_rel(*operands, 0.3), ops.flash_attn_rel(*operands, 0.3))
            got = freesam.flash_attn(*operands[:3], 0.3, return_lse=True)
            torch.testing.assert_close(got, ops.flash_attn(*operands[:3], 0.3, False), rtol=0, atol=0)
            turned = [x.transpose(1, 2).contiguous() for x in operands[:3]]
            wanted, _ = ops.flash_attn(*(x.transpose(1, 2) for x in turned), 0.3, True)
            got = freesam.flash_attn(*turned, 0.3, causal=True, layout="BNHD")
            assert torch.equal(got, wanted.transpose(1, 2)) and got.is_contiguous()
    assert run.call_count >= 8


@pytest.mark.gpu
def test_lazily_negated_keys_give_the_same_result_in_every_call():
    q, k, v, *_ = rel_inputs(1, 2, (4, 5), 16, torch.float32, "cuda")
    negated, wanted = torch.complex(k, k).conj().imag, freesam.flash_attn(q, -k, v)
    for _ in range(3):
        assert torch.equal(freesam.flash_attn(q, negated, v), wanted)


@pytest.mark.gpu
def test_a_plan_hides_no_error_and_no_call_from_a_mode():
    operands = rel_inputs(1, 2, (14, 14), 64, torch.float16, "cuda")
    for _ in range(3):
        freesam.flash_attn_rel(*operands)
    with FlopCounterMode(display=False), mock.patch.object(recording.Plan, "run") as run:
        freesam.flash_attn_rel(*operands)
    run.assert_not_called()
    with pytest.raises(FreesamError, match="K must be a dense tensor"):
        freesam.flash_attn_rel(operands[0], operands[1].to_sparse(), *operands[2:])
    with pytest.raises(FreesamError, match="V must have the device of Q"):
        freesam.flash_attn_rel(*operands[:2], operands[2].cpu(), *operands[3:])
    with pytest.raises(FreesamError, match="Q needs a gradient"):
        freesam.flash_attn_rel(operands[0].requires_grad_(), *operands[1:])
    with torch.no_grad():
        for _ in range(3):
            freesam.flash_attn_rel(*operands)
    with pytest.raises(FreesamError, match="Q needs a gradient"):
        freesam.flash_attn_rel(*operands)


@pytest.mark.gpu
def test_a_plan_that_runs_out_of_memory_raises_torchs_error():
    """Jobs catch it, and go on with smaller batches."""
    operands = rel_inputs(1, 2, (14, 14), 64, torch.float16, "cuda")
    attend(*operands)  # a first call makes the kernel's constants
    with mock.patch.object(recording, "_ALIGNMENT", 1 << 42):  # which the scratch block is padded to
        plan = recording.record(attend, operands)
    with pytest.raises(torch.OutOfMemoryError):
        plan.run(addresses_of(operands))
