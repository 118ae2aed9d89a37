"""Generate answers, and score them."""
