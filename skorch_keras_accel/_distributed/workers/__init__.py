"""`num_processes`: starts the workers of a fit, watches them, and takes back their result."""
