"""Callbacks for nets with `AccelerateMixin`. Those of skorch and Keras work beside them."""

from .ema import EMA
from .plot import LivePlot
from .resume import ResumeCheckpoint

__all__ = ["EMA", "LivePlot", "ResumeCheckpoint"]
