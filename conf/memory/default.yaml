recompute: []
