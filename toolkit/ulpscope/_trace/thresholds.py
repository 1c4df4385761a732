"""The numbers that decide a trace's answer. A rounding is half an epsilon, and a share lies in [0, 1]."""

# Measuring an error
TIES = 0.25  # Rounding may change this share of integer results, by breaking ties another way.
TYPICAL = 8  # Small elements have larger relative errors, so a quartile or peak counts above this factor.
MASK_FILL = -5e3  # A mask fills with one value below this, such as -1e4 or -1e9,
MASK_CERTAIN = -1e30  # and nothing else is below this, or below a quarter of the format's least value.
MASK_ROUNDINGS = 4  # A fill is the same in both runs, to within this.
MASK_SHARE = 0.01  # Fewer large values than this are data.
MASK_SPREAD = 1.02  # Adding scores to a fill moves it by less than this factor,
MASK_GAP = 8  # and leaves it this many times larger than any other value.

# Scoring a step
POINTWISE_PROBES, PROBES = 4, 16  # The sensitivity of a result takes more probes where many values meet.
FEW_ELEMENTS = 64  # A part with a smaller result gets twice the probes, since fewer elements average out.
PART_PROBES, RUN_PROBES = 4, 8  # Each of these is a rerun of the function.
POSITION_ROUNDINGS = 4  # Interpolation computes each position with a few float32 roundings.
TRUNCATED_ULPS = (0.75, 4)  # A truncated result is off by more than rounding, and by less than a wrong one.
TRUNCATED_PRECISION = 11  # Wider formats are not computed in a wider one first, so have no store to cut.

# Finding suspects
GROWTH = 3  # A step amplifies once the error that leaves it is this many times what enters.
OWN_SHARE = 0.9  # A step that makes this share of the error that leaves it amplifies nothing.
LEADING_SHARE = 0.5  # Of one line's steps, the first with this share of the worst error is named.
DROPPED_BITS = 1.01  # Floats rebuilt from bits lost some if they moved by more than one rounding.
EARLY_CAST = 1 / 8  # A cast that adds fewer roundings than this is all but exact.
HEALED_GROWTH = 2  # A NaN or infinity did no harm if the error past it is at most this times that before.
VOID_ROUNDINGS = 1000  # A promoted result within this many float64 roundings of 0 is only noise.
LOOP_TURNS = 8  # A line that runs less often cannot pile up enough rounding to matter.
LEAST_ERROR = 1.5  # A final error of fewer roundings is not worth a search for what amplified it.
MOST_STEPS = 32  # A longer part says little about where to look.
MOST_TRIED = 3  # Of one suspect's parts, or of the amplifiers. Each costs a rerun.
MOST_LOCAL = 6  # Of the casts and kernels, and again of the overflows and NaN.
MOST_LOOPS = 2  # The steps of one loop's body are mostly one fault.

# Lining up another runtime's values with a torch model's
MOST_COMPARED = 6  # Of the values whose norms are those of a tensor, this many are read.
MOST_AXES = 5  # With more axes, their other orders are too many to try.
WINDOW = 32  # A counterpart that has no name is among the next this many values of its shape.
NEAR = 1e-4  # A value within this relative gap is the counterpart, with no need to confirm that.
ALIKE = 0.7  # A value within this relative gap is tried first. Unrelated values are 1 or more apart.
MOST_EDITS = 300  # Of a module, and again of the ways to load other weights. Each costs a run of it.
TIED = 2  # An edit of a module fits as well as the best if it leaves at most this times its gap.
MOST_GUESSES = 6  # For one tensor,
MOST_LINING_RUNS = 64  # and for all. Each costs a run of the torch model.

# Judging an experiment by the share of the final error that it removes
MATTERS = 0.25  # Less blames no step, unless the step's own error proves a fault.
ENOUGH = 0.8  # This ends the search.
BETTER = 0.1  # A larger part or a later module must remove this much more to be preferred.
SLIGHT = 0.1  # Below this, a note says that the fault barely shows.
SAME = 0.02  # Shares or errors this close are equal, since reruns may add in another order.
NO_HELP = 0.01  # Below this, a swap is said not to help.
REPEAT_ROUNDINGS = 2  # A kernel that adds in any order repeats its result to within this.
CHECKSUM_RTOL = 1e-3  # A step whose checksum moved further is no longer the one that was traced.

# Judging compiled code
WORSE = 1.25  # A compiled or an eager result is the less accurate one if its error is this many times larger.
FEW_NODES = 8  # Of more nodes than this, the last one's module says little, so their parent is named.

# Keeping modules in float32
NAME_COST = 0.01  # One name fewer in the set is worth this share of the model's traffic.

# Comparing two versions
MOST_SWAPS = 8  # Of single modules, and again of whole layers. Each costs a rerun.
MINOR_GAP = 30  # A module that adds this many times less than the worst is not tried first.
VOTERS = 8  # This many tensors vote on where a piece lies within the whole.
SAME_PIECE = 0.05  # One of them must match there to within this, as it does across 16-bit formats,
SLIGHT_PIECE = 1e-4  # and if all match to within this, no other place is tried.
SAME_FORMULA = 1e-9  # One formula in float64 agrees with itself to within this relative gap.
UNEXPLAINED = 4  # A final gap above this multiple of the versions' own errors is not their rounding.
