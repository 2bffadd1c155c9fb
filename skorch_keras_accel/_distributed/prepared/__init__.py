"""Modes in which accelerate prepares a copy of the model: DeepSpeed, XLA, fp8 and torch's FSDP."""
