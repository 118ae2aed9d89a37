"""Load a trained cell, to merge it, score it or talk to it."""
