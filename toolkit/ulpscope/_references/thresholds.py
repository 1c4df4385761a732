"""The limits behind references and their noise. docs/figures.md has the measurements."""

# A score is an error divided by the noise. Sound library kernels stay under this one.
SOUND_SCORE = 16.0
# No evaluation order earns more room than this, however many terms it adds.
MOST_SOUND_SCORE = 100.0
# A sound side may score this many times what a plain evaluation order scores.
PLAIN_ORDER_MARGIN = 3
# Kernels for formats with fewer bits than this accumulate in float32, so their sums lose nothing.
ACCUMULATOR_BITS = 24
# The numbers of terms that `count_terms` tells apart. Shorter sums stay within SOUND_SCORE.
TERM_COUNTS = (16384, 4096, 1024, 256, 64)

# With fewer probes than this, an element's noise rises to the lower quartile of about this many in its row,
# but by no more than this factor, so that a small element keeps a small noise.
ENOUGH_PROBES, POOLED_ELEMENTS, MOST_POOLED = 3, 256, 128

# The root mean square of a rounding's relative error, as a share of its bound.
TYPICAL_ROUNDING = 0.42
# A plain implementation rounds its inputs once more, and its result this many times.
PLAIN_ROUNDINGS = 3
# By chance, a 2-norm over n elements grows by up to the first over √n. Each row may share one rounding,
# such as its norm's, which adds the second over the root of their number.
FEW_ELEMENTS, SHARED_ROUNDING = 1.2, 0.4
# The worst row, column or tile is this much worse, and is allowed this share of the mean variance too.
PART_CHANCE, PART_FLOOR = 1.6, 1 / 16
# The side of a tile, which is the least that kernels use.
TILE = 16

# A side that scores low is still not cleared if it stands out from the other evaluation orders:
# by this many times the sound limit, in ULPs of the largest result;
AMPLIFIED_MARGIN = 2
# for a result that jumps, by this factor, in these parts of the largest result;
COARSE_MARGIN, COARSE_PARTS = 4, 64
# for an algorithm that is accurate in norm, by this share of a small element.
SMALL_ELEMENT_ERROR = 0.01

# Constants written for float32 may move a result by this many times its noise in float32.
CONSTANT_ROUNDINGS = 4
# Two references differ only at a tie if a relative step this small, far below any input's rounding,
TIE_STEP = 2.0**-44
# shrinks their gap by this factor, and the gap was at least this share of the result.
TIE_SHRINK, LEAST_TIE_GAP = 64, 2.0**-10
# Where such a step moves a result at all, this many are tried.
TIE_TRIES = 16
# To tell a formula's gap from rounding, the inputs move by this many times the gap, within this range.
SHAKE_GAIN, SHAKE_RANGE = 8, (2.0**-20, 2.0**-7)
# An error that then changes by less than this share belongs to the formula.
STABLE_ERROR = 0.25

# A probe for a jump moves the inputs by this many roundings, and at most this many probes are made.
JUMP_ROUNDINGS, MOST_PROBES = 3, 32
# A probe explains an error if it reproduces it to one part in this many,
JUMP_MATCH = 16
# and moves the result this many times further than the lower quartile of the probes does.
JUMP_SIZE = 64
# An integer that is no index may be off by this many times the furthest that a probe moves it.
INTEGER_JUMP_REACH = 2

# Below this share of the largest element, a promoted result may be float64's own rounding.
PROMOTED_FLOOR = 2.0**-44
# A promoted result below this share of the side's error may be nothing but float64's own rounding.
CANCELLED = 2.0**-20
# A function still rounds inside if it ignores this share of one rounding, but not this relative change.
IGNORED_STEP, NOTICED_STEP = 2.0**-8, 2.0**-5
# Float64 cannot hold one of its own roundings, so a probe of it is magnified. Results are as linear there.
PROBE_GAIN = 2.0**20
# The least relative step whose effect a difference of two float64 runs resolves.
LEAST_FLOAT64_STEP = 2.0**-26

# LAPACK's own tests accept a residual of this many n·eps.
RESIDUAL_ROUNDINGS = 30
# Vectors whose lengths are this close to 1 may come from a decomposition.
UNIT_LENGTH_ERROR = 0.1
# Two float64 results hold the same values if they agree this closely, as float32 results never do.
SAME_IN_FLOAT64 = 1e-9

# A gradient is checked along this many directions, by this relative step, where curvature is negligible.
DIRECTIONS, DERIVATIVE_STEP = 4, 2.0**-22
# It is wrong if it misses the slopes by this many times their own doubt, and by this share of them.
DERIVATIVE_MARGIN, FINEST_DERIVATIVE_ERROR = 8, 1e-4
# Slopes too doubtful to blame it still confirm it only to within this share.
MOST_DERIVATIVE_DOUBT = 1e-3
