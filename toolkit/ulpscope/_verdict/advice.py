"""The next step that a verdict recommends."""

from .decision import Advice
from .terms import Cause

FOR_CAUSE = {
    Cause.ROUNDING: Advice(
        "Rounding explains both errors on this input. Set the tolerance that calibrate() measures.",
        "Rounding explains both errors on this input. Set the tolerance that --export measures, given sides "
        "that can run and no --inputs.",
    ),
    Cause.ILL_CONDITIONED: Advice("This input amplifies any rounding. Change the input, or test a residual."),
    Cause.DIFFERENT_FORMULA: Advice(
        "Align the definitions, and check that op= and its parameters say what is meant.",
        "Align the definitions, and check that --op and --param say what is meant.",
    ),
    Cause.RANGE: Advice(
        "The answer fits the format, but a step gives infinity, NaN or zero. Widen it, or rescale."
    ),
    Cause.TYPE_SEMANTICS: Advice("Align the dtypes and the rules for integers; no tolerance settles this."),
    Cause.EMPTY_INPUT: Advice("The sides treat 0-size inputs differently. Align the behaviour."),
    Cause.NON_UNIQUE: Advice(
        "Either side of an exact tie is valid. Keep ties out of the test, or agree on one rule."
    ),
}
FOR_STATUS = {
    "raised": Advice(
        "Make that side run on these inputs, a tuple. If it needs tensors, us.on('torch', fn) makes them."
    ),
    "crashed": Advice(
        "A crash is a bug whatever the input. Report it, and judge the other side against 'exact'."
    ),
    "timed_out": Advice("Try a smaller input, or add the environment again with a longer --timeout."),
    "unsupported": Advice(
        "Choose a dtype and device that both sides support, or judge the other against 'exact'."
    ),
    "unrecorded": Advice("Record this input there, with record(..., inputs=[...])."),
}
FOR_UNDEFINED_STEP = Advice(
    "The result is defined here, but a step such as 0/0 or 0·∞ is not, in any format. Guard that step."
)
FOR_ANY_NAN = Advice(
    "The answer fits the format, but a step gives NaN. Look for a 0/0 to guard, or an overflow to avoid."
)
NO_EXACT_RESULT = Advice(
    "The exact result is not known here, as where it cancels to 0. Try another input, or leave this output "
    "out; for gradients, name another in grad=.",
    "The exact result is not known here, as where it cancels to 0. Try another input.",
)
OTHER_DTYPES = Advice(
    "Each side is sound in its own dtype. Cast both to the narrower one before comparing them."
)
UNALIGNED = Advice(
    "This is no rounding, so no tolerance should cover it. If expected is the definition, actual has a bug: "
    "give that function to diagnose() as op= to say so.",
    "This is no rounding, so no tolerance should cover it. If expected is the definition, actual has a bug.",
)
SAY_WHAT_IS_MEANT = Advice(
    "Say what is computed: op= takes a catalogue name, a function that can be replayed, or us.define(...).",
    "Say what is computed: --op takes the name of an operator.",
)
SWEEP = Advice(
    "sweep() over more inputs shows whether the error grows into a fault.",
    "`ulpscope sweep` over more inputs shows whether the error grows into a fault.",
)
