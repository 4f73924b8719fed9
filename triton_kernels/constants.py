"""The package's constants, wrapped so that kernels may read them."""

import math

import triton.language as tl

from attnmask.core import call, dropout, plan, rules
from attnmask.triton_kernels import launch

LO, HI, TAG, SOLID, ALT = map(tl.constexpr, (plan.LO, plan.HI, plan.TAG, plan.SOLID, plan.ALT))
DEAD, WORD, CELL_ANY, CELL_ALL = map(tl.constexpr, (plan.DEAD, plan.WORD, plan.CELL_ANY, plan.CELL_ALL))
LSE, ROW_MAX, LOG2_SUM, STAT_ROWS = map(tl.constexpr, (call.LSE, call.ROW_MAX, call.LOG2_SUM, call.STAT_ROWS))
HUGE_LOGIT = tl.constexpr(call.HUGE_LOGIT)
MIX_A, MIX_B, DRAW_BITS = map(tl.constexpr, (dropout.MIX_A, dropout.MIX_B, dropout.DRAW_BITS))
FAR = tl.constexpr(rules.FAR)
LOG2_E, LN_2, INF = map(tl.constexpr, (call.LOG2_E, math.log(2), math.inf))
# A finite start for a running maximum, since -inf minus -inf is NaN.
LOWEST = tl.constexpr(-3.4028234e38)
INTERPRETED = tl.constexpr(launch.INTERPRETED)
