"""Who runs next, and the loop that runs them on the context's worker."""
