"""Which earlier frames an object attends to."""

from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

RECENT = 6  # frames whose memories are read, beside the prompted ones
POINTERS = 15  # and frames whose pointers are

T = TypeVar("T")


class Recall(NamedTuple):
    """What one object attends to on one frame."""

    memories: list[tuple[int, Tensor]]  # [h w, 64], each with its row of the table of ages
    pointers: list[tuple[float, Tensor]]  # [1, C], each with its age: 1 is that of the oldest recent one


class History(NamedTuple, Generic[T]):
    """One object's results by frame, and how to get a memory and a pointer from a result."""

    prompted: Mapping[int, T]
    tracked: Mapping[int, T]
    memory_of: Callable[[T], Tensor]
    pointer_of: Callable[[T], Tensor]

    def recall(
        self,
        frame: int,
        *,
        reverse: bool = False,
        stride: int = 1,
        most_prompted: int = -1,
        length: int | None = None,
    ) -> Recall:
        """stride: between the recent memories, apart from the previous frame's.
        most_prompted: how many prompted frames to attend to, or -1 for all.
        length: of the video, if known. SAM 2 scales the pointers' ages to a video that is very short.
        """
        sign, chosen = -1 if reverse else 1, _nearest(frame, self.prompted, most_prompted)
        reach = POINTERS if length is None else min(length - 1, POINTERS)

        def recent(frames: list[int]) -> list[tuple[int, T]]:
            """A prompted frame that was not chosen counts as any other."""
            results = (self.tracked.get(at, None if at in chosen else self.prompted.get(at)) for at in frames)
            return [(place, result) for place, result in enumerate(results) if result is not None]

        second = (sign * frame - 2) // stride * stride
        remembered = [frame - sign, *(sign * (second - stride * i) for i in range(RECENT - 1))]
        memories = [(RECENT, self.prompted[at]) for at in chosen] + recent(remembered)[::-1]
        pointers = [(age, self.prompted[at]) for at in chosen if (age := sign * (frame - at)) >= 0]
        pointers += [
            (place + 1, one) for place, one in recent([frame - sign * (i + 1) for i in range(reach)])
        ]
        return Recall(
            [(age, self.memory_of(result)) for age, result in memories],
            [(age / max(1, reach), self.pointer_of(result)) for age, result in pointers],
        )


def _nearest(frame: int, prompted: Mapping[int, object], most: int) -> list[int]:
    """The nearest on each side, and then the nearest of the rest."""
    if most < 0 or len(prompted) <= most:
        return list(prompted)
    by_distance = sorted(prompted, key=lambda at: abs(at - frame))
    sides = [at for at in by_distance if at < frame][:1] + [at for at in by_distance if at >= frame][:1]
    return list(dict.fromkeys(sides + by_distance))[:most]
