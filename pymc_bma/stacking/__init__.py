"""For when no model is true: leave-one-out scores, stacking and a check of averaging."""
