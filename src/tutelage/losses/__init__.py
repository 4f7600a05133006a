"""Pure tensor functions: one value per token in, one value per token out."""
