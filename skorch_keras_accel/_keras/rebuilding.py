"""Rebuilds the parts of a Keras net that `changes.py` has found outdated, in the right order."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import changes, compiling, components
from .model import FittedKerasModel


@dataclass(frozen=True)
class Rebuilder:
    """Brings a model's targets, loss and optimizer up to date.

    The order matters: new layers may change the targets, new targets the loss, and a new torch
    criterion the optimizer.

    Attributes
    ----------
    criterion, metrics
        The net's parameters of those names.
    bind_targets
        Matches the targets to the model, given made-up rows and its output for them.
    initialize
        Takes "criterion" or "optimizer", and has the net build that part anew.
    """

    model: FittedKerasModel
    criterion: object
    metrics: object
    bind_targets: Callable[[Any, Any], None]
    initialize: Callable[[str], None]

    def update_targets(self) -> None:
        """Match the targets to the model's output again, if the user has replaced a layer."""
        model = self.model
        if "layers" not in model.outdated:
            return
        model.targets = copy.copy(model.targets)  # A rollback restores the former.
        x, y_pred = components.try_module(model)
        self.bind_targets(x, y_pred)

        has_default_loss = self.criterion is None and model.compiled_with.get("loss") is None
        follow_up = "criterion" if has_default_loss else "compilation"
        model.outdated = (model.outdated - {"layers"}) | {follow_up}

    def update_loss(self) -> None:
        """Catch up with all changes to the model's output, its loss and its metrics."""
        model = self.model
        self.update_targets()
        if "criterion" in model.outdated:
            self.initialize("criterion")
            if model.torch_params():
                model.outdated |= {"optimizer"}
        elif "metrics" in model.outdated:
            compiling.recompile(model.module, **components.make_metrics(model, self.metrics))
        if "compilation" in model.outdated:
            changes.fit_targets_to_compilation(model)
        model.outdated -= {"criterion", "metrics", "compilation"}

    def update_optimizer(self) -> bool:
        """Build the optimizer anew if it is outdated, and tell whether it was."""
        model = self.model
        optimizer_changes = model.outdated & changes.OPTIMIZER_CHANGES
        if not optimizer_changes:
            return False
        old_optimizer = model.optimizer
        self.initialize("optimizer")
        changes.carry_over(old_optimizer, model.optimizer, optimizer_changes)
        return True
