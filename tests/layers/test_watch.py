"""What `Watch` notices, and what it leaves alone."""

import gc
import weakref

import pytest
import torch
from torch import nn

from freesam.layers.watch import Watch, checking_once, parts_of


def model():
    owner = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 2))
    owner.table = nn.Parameter(torch.zeros(2))
    return owner.requires_grad_(False)


CHANGES = {
    "a written weight": lambda m: m[0][0].weight.add_(1),
    "a written buffer": lambda m: m[0][1].running_var.add_(1),
    "the owner's written tensor": lambda m: m.table.add_(1),
    "a moved weight": lambda m: setattr(m[1].weight, "data", torch.zeros(2, 2)),
    "a replaced weight": lambda m: setattr(m[1], "bias", nn.Parameter(m[1].bias.data)),
    "a removed weight": lambda m: setattr(m[1], "bias", None),
    "a replaced part": lambda m: m.__setitem__(1, nn.Linear(2, 2)),
    "a removed layer": lambda m: m[0].__delitem__(1),
    "an added layer": lambda m: m[0].append(nn.ReLU()),
    "a hook": lambda m: m[0][0].register_forward_hook(print),
    "a pre-hook": lambda m: m[1].register_forward_pre_hook(print),
    "a replaced method": lambda m: setattr(m[1], "forward", print),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change):
    watch = Watch(parts_of(owner := model()))
    owner.eval()(torch.zeros(1, 2))
    owner.register_forward_hook(print)
    assert watch.is_current(parts_of(owner))
    CHANGES[change](owner)
    assert not watch.is_current(parts_of(owner))


def test_other_children_and_values_may_change():
    watch = Watch(parts_of(owner := model(), "0."), written=owner.buffers())
    owner[1] = nn.ReLU()
    owner[0][0].weight.add_(1)
    assert watch.is_current(parts_of(owner, "0."))


def test_tensors_from_inference_mode_are_watched_by_address():
    with torch.inference_mode():
        watch = Watch(parts_of(owner := model()))
    assert watch.is_current(parts_of(owner))


def test_an_owner_that_keeps_its_watch_is_freed_at_once():
    owner = model()
    owner.watch, alive = Watch(parts_of(owner)), weakref.ref(owner[1].weight)
    gc.disable()
    try:
        del owner
        assert alive() is None
    finally:
        gc.enable()


def test_inside_one_loop_it_looks_only_until_it_has_found_no_change():
    owner, passed = model(), set()
    sound, stale = Watch(parts_of(owner, "1.")), Watch(parts_of(owner))
    owner[0][0].weight.add_(1)
    for _ in range(2):
        with checking_once(passed):
            assert sound.is_current(parts_of(owner, "1.")) and not stale.is_current(parts_of(owner))
        owner[1].weight.add_(1)
    assert not sound.is_current(parts_of(owner, "1."))


def test_an_inner_loop_shares_what_the_outer_one_has_found():
    watch = Watch(parts_of(owner := model()))
    with checking_once():
        assert watch.is_current(parts_of(owner))
        owner[1].weight.add_(1)
        with checking_once():
            assert watch.is_current(parts_of(owner))
    with checking_once():
        assert not watch.is_current(parts_of(owner))
