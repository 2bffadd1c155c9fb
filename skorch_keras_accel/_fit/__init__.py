"""One fit: the fitted model, the plan, the loop over batches and the update."""
