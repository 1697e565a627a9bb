"""Copies to and from a device never share or overwrite memory, and pin a bounded amount of it."""

import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE

from freesam.kernels import transfer
from freesam.kernels.transfer import Download, to_device, to_numpy

BYTE = np.dtype(np.uint8)


@pytest.fixture
def pinned(monkeypatch):
    """The sizes of the blocks taken, which are ordinary memory here."""
    sizes = []
    monkeypatch.setattr(transfer, "_pin", lambda n: sizes.append(n) or torch.empty(n, dtype=torch.uint8))
    return sizes


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("shape", [(), (0, 4), (3, 5), (300, 200)])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_a_round_trip_is_a_writable_copy(shape, dtype):
    source = np.asarray(np.random.default_rng(0).integers(0, 2, shape)).astype(dtype)
    view = source[::-1].T if shape else source[...]
    view.flags.writeable = False
    want, tensor = view.copy(), to_device(view, DEVICE)
    source[...] = 1
    assert tensor.is_contiguous()
    same, turned = to_numpy(tensor, tensor.t())
    np.testing.assert_array_equal(same, want, strict=True)
    np.testing.assert_array_equal(turned, want.T, strict=True)
    assert turned.flags.writeable and turned.flags.c_contiguous


def test_a_block_returns_only_after_its_last_view_and_its_copy(pinned):
    pool = transfer._Pool(1 << 14)
    array, block = pool.acquire((5000,), BYTE)
    view = torch.from_numpy(array.reshape(50, 100)[3:].T)
    del array
    assert pool.acquire((5000,), BYTE) is None
    block.copied = SimpleNamespace(query=lambda: False)
    del view
    assert pool.acquire((5000,), BYTE) is None
    block.copied = SimpleNamespace(query=lambda: True)
    assert pool.acquire((8192,), BYTE)[1] is block and pinned == [8192]


def test_kept_arrays_stay_intact_and_within_the_limit(pinned):
    pool, random, kept = transfer._Pool(1 << 20), np.random.default_rng(0), {}
    for index in range(600):
        if acquired := pool.acquire((int(2 ** random.uniform(0, 18)),), BYTE):
            acquired[0][:] = index % 256
            kept[random.integers(60)] = index % 256, acquired[0]
    assert all((array == value).all() for value, array in kept.values())
    assert 1 << 19 < sum(pinned) <= 1 << 20


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("cut", [np.s_[:], np.s_[::-1], np.s_[1:, 3::2], np.s_[..., ::-1]])
def test_torch_stages_a_photograph_of_any_strides_even_if_it_is_read_only(monkeypatch, cut):
    monkeypatch.setattr(transfer, "_SHARED", 1)
    source = np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8)[cut]
    source.flags.writeable, target = False, np.zeros(source.shape, np.uint8)
    transfer._copy(target, source)
    assert np.array_equal(target, source) and not source.flags.writeable


@pytest.mark.parametrize(("limit", "piece"), [(0, 4096), (1 << 16, 4096), (1 << 16, 512)])
def test_arrays_that_share_an_upload_are_aligned_copies(pinned, monkeypatch, limit, piece):
    monkeypatch.setattr(transfer, "_PIECE", piece)
    monkeypatch.setattr(transfer, "_transit", transfer._Pool(limit))
    monkeypatch.setattr(transfer, "_mark", lambda device: None)
    arrays = [np.random.default_rng(n).integers(0, 256, (n, 33), np.uint8)[::-1, ::2] for n in (1, 7, 40)]
    for tensor, array in zip(transfer._upload_together(arrays, DEVICE), arrays, strict=True):
        assert tensor.flatten()[: array.size].tolist() == array.ravel().tolist()
        assert tensor.data_ptr() % 16 == 0


@pytest.mark.parametrize("limit", [0, 1 << 16])
@pytest.mark.parametrize("shape", [(100, 70), (2, 9, 500), (5000,)])
def test_a_large_upload_goes_in_pieces(pinned, monkeypatch, shape, limit):
    monkeypatch.setattr(transfer, "_PIECE", 2048)
    monkeypatch.setattr(transfer, "_transit", transfer._Pool(limit))
    monkeypatch.setattr(transfer, "_mark", lambda device: None)
    array, out = np.random.default_rng(0).integers(0, 256, shape, np.uint8), torch.zeros(shape).byte()
    transfer._upload(array[::-1], out)
    assert np.array_equal(out.numpy(), array[::-1]) and pinned == [4096] * bool(limit)


@pytest.mark.gpu
@pytest.mark.parametrize("transit", [0, 1 << 22])
def test_results_past_the_limit_are_pageable_and_right(monkeypatch, transit):
    monkeypatch.setattr(transfer, "_results", transfer._Pool(1 << 22))
    monkeypatch.setattr(transfer, "_transit", transfer._Pool(transit))
    downloads = []
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.empty(1 << 18, device="cuda")
        for index in range(8):
            downloads.append(Download(tensor.fill_(index)))
    with ThreadPoolExecutor(2) as threads:
        arrays = [array for (array,) in threads.map(Download.wait, downloads)]
    assert all((array == index).all() for index, array in enumerate(arrays))
    assert [torch.from_numpy(array).is_pinned() for array in arrays] == [True] * 2 + [False] * 6


@pytest.mark.gpu
@pytest.mark.parametrize("size", [100, 1 << 20])
def test_a_pinned_array_may_be_overwritten_while_the_stream_is_busy(size):
    (array,) = to_numpy(torch.zeros(size, device="cuda"))
    torch.cuda._sleep(50_000_000)
    tensors = []
    for index in range(4):
        array[:] = index
        tensors.append(to_device(array, "cuda"))
    array[:] = -1
    assert all((tensor == index).all() for index, tensor in enumerate(tensors))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_copy_of_a_result(monkeypatch):
    if DEVICE == "cuda":
        (result,) = to_numpy(torch.full((5000,), 7, dtype=torch.uint8, device=DEVICE))
    else:  # shared, as the driver maps pinned memory
        monkeypatch.setattr(transfer, "_pin", lambda n: torch.frombuffer(mmap.mmap(-1, n), dtype=torch.uint8))
        result, _ = transfer._results.acquire((5000,), BYTE)
        result[:] = 7
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.read(reader, 1)
        intact = (result == 7).all()
        result[:] = 9
        os._exit(0 if intact else 1)
    result[:] = 8
    os.write(writer, b"x")
    assert os.waitpid(child, 0)[1] == 0 and (result == 8).all()
    os.close(reader)
    os.close(writer)
