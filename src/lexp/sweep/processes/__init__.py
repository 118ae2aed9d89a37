"""Start a job's workers, watch them, and end them."""
