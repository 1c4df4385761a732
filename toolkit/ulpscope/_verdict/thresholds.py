"""The limits behind a verdict. Those of the noise are in `_references/thresholds.py`."""

# Grades

# A side is faulty once it scores this many times the limit for sound ones. In between it is unclear.
FAULT_FACTOR = 2.5
# In norm, a sound side loses at most this many times what a plain implementation does. Kernels for float32
# and float64 get more room, since they approximate functions to a few ULPs.
SOUND_NORM, WIDE_SOUND_NORM = 2.0, 6.0
# The limit rises to this many times what the definition or another sound run was seen to lose.
PEER_NORM = 2.0
# A run with every step rounded is the worst of the sound ones already, so it needs less room.
STEPWISE_NORM = 1.5
# Past this many operations, as in a model, a few amplified roundings make up the norm, which needs this room.
LONG_COMPUTATION, LONG_COMPUTATION_ROOM = 200, 3
# A 2-norm varies little, so this many times its limit proves a fault.
NORM_FAULT_FACTOR = 1.5
# By whether the format is narrow, the ratio in norm that no further probe could explain.
GROSS_NORM = {True: 8.0, False: 500.0}
# A black box that loses this many times what the definition does is not cleared: the noise could hide a bug.
HIDDEN_LOSS = 8
# Of two sound sides, one is called much more accurate if it loses this many times less.
MUCH_MORE_ACCURATE = 4
# Lost digits in a few small elements count if other implementations lose this many times less.
AVOIDABLE_LOSS = 16
# Beyond this many, a side may cross at most this many times the jumps that a sound run does.
FREE_JUMPS, MOST_JUMPS = 32, 8
# Rounding crosses them in both directions. With this share in one, it is a fault.
ONE_WAY_JUMPS = 0.95
# Beside an exact zero, a count of ULPs is astronomical and says nothing.
MEANINGFUL_ULP = 1e18
# An error is also given at the output's scale if it is this many times smaller there.
SCALE_NOTE = 8
# Small elements of a result that is accurate in norm get a note past this many times the limit.
SMALL_ELEMENT_NOTE = 10
# Values that all fit a narrow format prove something from this many values, and this many distinct ones.
LEAST_SHORT_VALUES, LEAST_DISTINCT_VALUES = 32, 16
# Errors that are small at the output's scale count anyway if they spoil this share of the elements.
MANY_ELEMENTS = 0.15
# Sound sides are "ill conditioned" past this amplification, or half their digits if that is less,
MUCH_AMPLIFICATION = 1000
# provided that one of them has lost at least this share of it.
AMPLIFIED_SHARE = 0.1
# A black box quantises as the other side does if it is this many times nearer to it than that is to exact.
SAME_QUANTISATION = 2
# A function that is not deterministic is run this many times in all.
RUNS = 3
# Runs that differ by this share in float64 are random; another order of additions changes far less.
RANDOM_GAP = 1e-6

# Drift and truncation

# Formats up to this precision are narrow. In wider ones sound kernels drift too, as polynomials do.
NARROW_BITS = 11
# A drift needs this many elements, this many standard errors and this many ULPs.
LEAST_DRIFTING, SIGMAS, LEAST_DRIFT = 256, 6, 0.02
# It is looked for in about this many elements.
MOST_DRIFTING = 2**17
# Its standard error is also taken over whole rows and columns, if there are this many.
LEAST_GROUPS = 4
# Elements further off than this many ULPs have cancelled, and would drown the others.
UNCANCELLED_ULP = 4
# A store truncates if this share of the results are cut, within this many ULPs, and this many would round up.
CUT_SHARE, CUT_SLACK, LEAST_ROUNDING_UP = 0.99, 0.01, 24
# Truncation costs the same anywhere in a binade. An error that follows the mantissa more is a wrong factor.
MANTISSA_CORRELATION = 0.6
# Under other noise, truncation shows as a mean error in this range, over mantissas of this spread,
TRUNCATION_MEANS, MANTISSA_SPREAD = (0.35, 0.8), 0.1
# whose part that does not follow the mantissa lies around half a ULP.
TRUNCATION_LEVELS = (0.3, 0.7)

# Causes. A size is an error relative to the result.

# A cast to a narrower format explains at most this size on a well-conditioned input.
NARROWING = 0.02
# These sizes are lost digits: in a float64 side; where no rerun works; against the side's own formula.
FLOAT64_LOSS, UNTESTED_LOSS, OWN_FORMULA_LOSS = 1e-6, 1e-4, 1e-3
# So are these in a stored result: for float64, and otherwise this many roundings, kept within this range.
STORED_FLOAT64_LOSS, STORED_ROUNDINGS, STORED_LOSS_RANGE = 1e-7, 64, (1e-3, 0.1)
# An error is rounding if float64 inputs shrink it by the first factor, or 8-bit inputs by the second.
WIDE_SHRINK, COARSE_SHRINK = 4, 100
# A small shake of the inputs is this many roundings. It is tried if it moves the result by less than this.
SHAKE_ROUNDINGS, MOST_SHAKE_EFFECT = 256, 1e-3
# A result that the shake moves by this many roundings has to notice it.
NOTICED_ROUNDINGS = 8
# An error that changes by the first share under that shake is no formula's, and by the second is rounding.
UNSTABLE_ERROR, ROUNDING_ERROR = 0.03, 0.1
# 16-bit inputs are shaken by this share. Errors that then correlate by more than the first are a formula's.
# Under the second, in this many elements, they are rounding, unless they have shrunk by this factor.
NARROW_SHAKE = 2.0**-4
SAME_PATTERN, OTHER_PATTERN, LEAST_PATTERN, NOISE_SHRINK = 0.9, 0.6, 8, 8
# Reruns are compared at no more than about this many of the faulty elements.
MOST_RERUN_ELEMENTS = 2**16
# A size past this may be an overflow or underflow on the way.
RANGE_LOSS = 0.25
# Inputs are rescaled to test the range only if they lie this many binades from 1, or an eighth of the range.
LEAST_RESCALING = 6
# The exact result has merely scaled if its exponents all moved alike to within this.
SCALING_SLACK = 0.01

# Symptoms

# Changed inputs explain a result if they shrink its typical error by this factor.
EXPLAINED_SHRINK = 16
# An accumulator is tried on axes this long, cut to this many terms, if this share of the results is faulty.
LEAST_ACCUMULATED, FEW_TERMS, ACCUMULATOR_SHARE = 64, 8, 0.25
# Unless the cause is known to be lost digits, the terms are tried in this many interleaved parts instead.
INTERLEAVED = 16
# Its error then has to shrink by this factor.
ACCUMULATOR_SHRINK = 3
# A formula's error changes by less than the second when the input is scaled by the first.
OFF_BINADE, SCALED_ALONG = 1.25, 0.15
# Nor does it change by more than this many times what rounding the input and the result does.
SCALED_ROUNDINGS = 2
# A constant factor needs this many distinct results, and has to shrink the error by this factor.
LEAST_SCALED_VALUES, SCALE_SHRINK = 4, 8
# A tail needs an axis of this length, and errors this many times those elsewhere, unlike a running sum.
LEAST_TAIL_AXIS, TAIL_CONTRAST = 3, 16
# Results count as moved by a rotation past this share of the tail's error.
ROTATION_NOISE = 0.25

# Rules

# A selection that rounding has flipped spoils at most this share of the rows.
FLIPPED_ROWS = 0.25
# From this many operations on, the advice names trace().
LEAST_TRACED_STEPS = 4
# Two references agree up to signs, or at a limit, if they are this close.
SAME_VALUES = 1e-6
# A side that borrows its reference is not cleared if it is this far off, and this many times its partner.
BORROWER_ERROR, BORROWER_MARGIN = 0.25, 32
# A gradient is a difference of terms about as large as dy, which the usual steps round this many times.
DY_ROUNDINGS = 4
# With fewer independent parts in a sample, the plain evaluation orders can all be lucky.
LEAST_SAMPLED_PARTS = 64

# Results that are not unique

# A residual up to the first is lost digits, and past the second belongs to another formula.
LOST_RESIDUAL, FOREIGN_RESIDUAL = 1e-3, 0.05
# Factors differ by rounding within this many sound residuals, and are alike within at least this many.
ROUNDING_RESIDUALS, ALIKE_RESIDUALS = 100, 4
# A matrix whose singular values span less than this ratio makes results valid by accident.
GENERIC_CONDITION = 1.1
# Without a ranking operation in sight, fewer integers than this may be valid indices by accident.
LEAST_INDICES = 8

# Under a declared precision, an error this many times the worst legitimate recipe's is a fault.
PRECISION_FAULT = 1.5
