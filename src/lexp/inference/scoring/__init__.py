"""Score saved models with no training: their settings, their data, the scores, and the comparison."""
