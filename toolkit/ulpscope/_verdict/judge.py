"""The whole decision on one output. The spec has run the sides and chosen the references."""

from . import conventions, rules
from .decision import Decision
from .first_decision import from_grades, with_cause, with_the_more_accurate
from .output import Output

# Each rule gets the decision so far, and returns a new one if it applies.
RULES: tuple[rules.Rule, ...] = (
    # The sides' own formulas differ in high precision: by a convention, or in earnest.
    *conventions.RULES,
    rules.formulas_differ,
    rules.weights_differ,
    # A side was graded by the precision that it may use.
    rules.precision_explains,
    # A reference that was inferred from a function may not deserve the trust that a blame needs.
    # A borrower is a side that has no reference of its own, and is measured against the other side's.
    rules.reference_shares_the_fault,
    rules.replay_may_misread,
    rules.threshold_follows_dtype,
    rules.interpolation_rounds_positions,
    rules.selection_may_flip,
    rules.gradient_cancels,
    rules.both_may_mean_it,
    rules.borrower_loses_far_more,
    rules.borrower_computes_something_else,
    rules.fault_may_be_chance,
    # A backward pass is more than a formula: it has to be the derivative of its forward pass.
    rules.backward_misses_the_derivative,
    rules.backward_is_unchecked,
    # The values are sound, but the types or shapes are not the same.
    rules.inputs_are_promoted_differently,
    rules.result_dtypes_differ,
    rules.shapes_differ,
    # Only a sample was judged.
    rules.sample_hides_the_cause,
)


def decide(output: Output) -> Decision:
    references = output.references
    if references.decided:  # no result, a 0-size input, or more than one right answer
        decision = references.decided
    else:
        accuracies = output.accuracies(references.truths)
        decision = from_grades(output, accuracies)
        decision = with_cause(output, decision)
    for rule in RULES:
        decision = rule(output, decision) or decision
    return with_the_more_accurate(output, decision)
