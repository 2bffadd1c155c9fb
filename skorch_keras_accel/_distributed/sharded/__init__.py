"""Shards weights among the processes of a fit: the plan, the shards, and how layers use them."""
