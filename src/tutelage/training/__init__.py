"""The step: sample, score, annotate, update."""
