"""Named barriers for the two warp groups of a block that is not warp-specialized."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def _with_group(CODE: gl.constexpr) -> None:
    """Run PTX that has the warp group's index in $0."""
    code: gl.constexpr = "mov.u32 $0, %tid.x; shr.u32 $0, $0, 7; " + CODE
    gl.inline_asm_elementwise(code, "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def issue_loads() -> None:
    """A barrier within the group. ptxas would otherwise delay each load until just before its use."""
    _with_group("add.u32 $0, $0, 1; bar.sync $0, 128;")


@gluon.jit
def begin_turns() -> None:
    """The groups then take turns, as with `common.turns`. Both must take the same number."""
    _with_group("{ .reg .pred second; setp.eq.u32 second, $0, 1; @second bar.arrive 3, 256; }")


@gluon.jit
def await_turn() -> None:
    _with_group("add.u32 $0, $0, 3; bar.sync $0, 256;")


@gluon.jit
def end_turn() -> None:
    _with_group("sub.u32 $0, 4, $0; bar.arrive $0, 256;")
