"""Fits on several processes: the strategies, the group of processes, and starting workers."""
