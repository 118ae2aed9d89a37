"""Ask workers for predictions and trials, and advise from them."""
