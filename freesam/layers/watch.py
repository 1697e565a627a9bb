"""Noticing that modules have changed, and with them what was derived from them or captured in a graph."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from operator import attrgetter, is_, itemgetter, methodcaller
from typing import Any

from torch import Tensor, nn

from freesam.layers.base import tensors_of, walk

Part = nn.Module | Tensor

_HOLDERS = itemgetter("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_VALUES, _VERSION = methodcaller("values"), attrgetter("_version")

_passed: ContextVar["set[Watch] | None"] = ContextVar("freesam_passed", default=None)


def parts_of(module: nn.Module, prefixes: str | tuple[str, ...] = "") -> list[Part]:
    """The children whose names, with a dot, have one of the prefixes, and the module's own tensors."""
    children = (child for name, child in module._modules.items() if f"{name}.".startswith(prefixes))
    return [*(child for child in children if child is not None), *tensors_of([module])]


class Watch:
    """Some parts of a model, with their submodules, tensors and forward hooks.

    This runs for every image and every click, so it scans the modules' dictionaries without a Python loop.
    It takes the parts at each call and not their owner, which may therefore keep it.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        written: Iterable[Tensor] | None = None,
        others: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """written: the tensors that must keep their values as well as their addresses; by default all.
        others: further mappings whose values must stay the same objects.
        """
        modules = [one for part in parts if isinstance(part, nn.Module) for one in walk(part)]
        self._owns, self._others = list(map(vars, modules)), others
        self._tensors = [*tensors_of(modules), *(part for part in parts if isinstance(part, Tensor))]
        # torch does not count writes to tensors that were made in inference mode.
        self._written = [x for x in (self._tensors if written is None else written) if not x.is_inference()]
        # These keep the addresses from being reused, so that a stale graph is safe to replay.
        self._alive = [tensor.detach() for tensor in self._tensors]
        self._members, self._numbers = self._members_of(parts), self._numbers_now()

    def is_current(self, parts: Sequence[Part]) -> bool:
        if (passed := _passed.get()) is not None and self in passed:
            return True
        members = self._members_of(parts)
        same = len(members) == len(self._members) and all(map(is_, members, self._members))
        if (same := same and self._numbers_now() == self._numbers) and passed is not None:
            passed.add(self)
        return same

    def _members_of(self, parts: Sequence[Part]) -> list[object]:
        holders = filter(None, chain.from_iterable(map(_HOLDERS, self._owns)))
        return [*parts, *chain.from_iterable(map(_VALUES, chain(holders, self._others)))]

    def _numbers_now(self) -> list[int]:
        """A module whose method is replaced gains an attribute."""
        return [*map(len, self._owns), *map(Tensor.data_ptr, self._tensors), *map(_VERSION, self._written)]


@contextmanager
def checking_once(passed: set[Watch] | None = None) -> Iterator[None]:
    """Inside, a Watch that has once found no change is added to `passed`, and looks no more.

    For loops such as a video's, where the scans would take a third of the host's time.
    passed: by default, that of the context around this one, or else a new set.
    """
    token = _passed.set(next(x for x in (passed, _passed.get(), set()) if x is not None))
    try:
        yield
    finally:
        _passed.reset(token)
