"""Whether a call may run: rules, subjects, the taint gate and the decision, as pure functions."""
