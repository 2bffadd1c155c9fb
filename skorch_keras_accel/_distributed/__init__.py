"""Where a fit runs: in one process, or in several that share each batch or the weights too."""
