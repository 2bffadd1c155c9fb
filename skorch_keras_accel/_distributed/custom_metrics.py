"""`CustomMetrics`: makes the user's Keras metrics add up over the processes, or refuses them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._keras.model import FittedKerasModel
from .._targets.metrics import ADAPTIVE, describe
from .._utils.modules import replaced
from .group import Group
from .metric_trials import Call, Finding, Merge, try_metric


class CustomMetrics:
    """The metrics of a model that are not known to be sums over rows, in one kind of pass.

    The processes merge metrics by adding up their variables. So the first step is watched, and each
    of these metrics is tried on the arguments that it gets there. One that takes a mean from each
    batch is then weighted by each process's share of the rows.

    Attributes
    ----------
    watches_next_step
        Whether the next step is watched, for which it must run the model's Python.
    """

    def __init__(self, model: FittedKerasModel) -> None:
        self.model = model
        self.watches_next_step = False
        #: The metrics, as the user has given them, about which the trials have left no doubt.
        self._settled: list[object] = []
        #: Where the metrics that need `Merge.MEAN` stand in `_metrics()`.
        self._averaged_positions: list[int] = []
        self._averaged: list[keras.Metric] = []

    def begin_pass(self) -> None:
        """Decide whether to watch a step. A callback may have compiled the model anew."""
        given = self._given()
        self.watches_next_step = list(map(id, given)) != list(map(id, self._settled))
        self._averaged = []

    def measuring(self, group: Group, row_share: float) -> AbstractContextManager[object]:
        """Return the scope of a step on this process's share of the rows."""
        if self.watches_next_step or self._averaged_positions:
            return self._measuring(group, row_share)
        return nullcontext()

    @contextmanager
    def _measuring(self, group: Group, row_share: float) -> Iterator[None]:
        metrics = self._metrics() if self.watches_next_step else self._averaged_metrics()
        before = {key: value.clone() for key, value in _values(metrics).items()}

        if self.watches_next_step:
            with self._recording_calls() as calls:
                yield
            self._decide(group, calls)
        else:
            yield

        # Of what the step has added to a variable, only this process's share stays.
        for key, value in _values(self._averaged_metrics()).items():
            start = before[key] if key in before else torch.zeros_like(value)
            value.copy_(start + row_share * (value - start))

    # Which metrics there are

    def _given(self) -> list[object]:
        """Return the custom metrics, also before Keras has made objects of the compiled ones."""
        compiled = keras.tree.flatten(self.model.compiled_metrics())
        custom = [metric for metric in compiled if metric is not None and _is_custom(metric)]
        return [*self._held(), *custom]

    def _held(self) -> list[keras.Metric]:
        held = keras_compat.held_metrics(self.model.module)
        # A layer may give a `Mean` either its rows or their mean.
        return [
            metric for metric in held if type(metric) is keras.metrics.Mean or _is_custom(metric)
        ]

    def _metrics(self) -> list[keras.Metric]:
        """Return the custom metrics. The compiled ones are missing until a step has had rows."""
        compiled = keras_compat.built_metrics(self.model.module)
        return [*self._held(), *filter(_is_custom, compiled)]

    def _averaged_metrics(self) -> list[keras.Metric]:
        if len(self._averaged) < len(self._averaged_positions):
            metrics = enumerate(self._metrics())
            positions = self._averaged_positions
            self._averaged = [metric for position, metric in metrics if position in positions]
        return self._averaged

    # The watched step

    @contextmanager
    def _recording_calls(self) -> Iterator[dict[int, Call]]:
        """Yield a dict that gets the last call of each metric's `update_state`, by its id."""
        calls: dict[int, Call] = {}
        watched: set[int] = set()

        with ExitStack() as undo:

            def watch(metric: keras.Metric) -> None:
                update_state = metric.update_state

                def record_and_update(*args: Any, **kwargs: Any) -> Any:
                    calls[id(metric)] = Call(args, kwargs)
                    return update_state(*args, **kwargs)

                undo.enter_context(replaced(metric, update_state=record_and_update))
                watched.add(id(metric))

            def watch_new_metrics() -> None:
                for metric in self._metrics():
                    if id(metric) not in watched:
                        watch(metric)

            watch_new_metrics()
            module = self.model.module
            undo.enter_context(keras_compat.after_building_metrics(module, watch_new_metrics))
            yield calls

    def _decide(self, group: Group, calls: dict[int, Call]) -> None:
        """Try the metrics on their calls, and agree with the other processes on how they merge."""
        own_findings = {}
        for position, metric in enumerate(self._metrics()):
            if id(metric) in calls:
                own_findings[position, metric.name] = try_metric(metric, calls[id(metric)])

        findings: dict[tuple[int, str], list[Finding]] = {}
        for findings_of_rank in group.all_gather_object("the custom metrics", own_findings):
            for key, finding in findings_of_rank.items():
                findings.setdefault(key, []).append(finding)

        self.watches_next_step = False
        self._settled = self._given()
        self._averaged_positions = []
        self._averaged = []
        for (position, name), of_metric in findings.items():
            merges = set.intersection(*(finding.merges for finding in of_metric))
            if not merges:
                raise ValueError(
                    f"The metric {name!r} cannot be combined with several processes, because it is "
                    "no sum or mean over rows. Use one of Keras's, such as RootMeanSquaredError; "
                    "or let it add up sums in variables that start at zero, and do the rest in "
                    "`result`; or compute it with skorch's EpochScoring."
                )
            if Merge.SUM not in merges:
                self._averaged_positions.append(position)
            if not any(finding.is_conclusive for finding in of_metric):
                self._settled = []  # The next pass tries other rows.


def _values(metrics: list[keras.Metric]) -> dict[int, torch.Tensor]:
    """Return the tensor of each variable of some metrics once, by the variable's id."""
    variables = [variable for metric in metrics for variable in metric.variables]
    return {id(variable): variable.value.detach() for variable in variables}


def _is_custom(metric: Any) -> bool:
    """Tell whether a metric, in any form that `compile` takes, may be no sum over rows."""
    if isinstance(metric, str):
        if metric.lower() in (*ADAPTIVE, "ce", "crossentropy"):
            return False
        metric = keras.metrics.get(metric)

    description = describe(metric)
    if description is None or description.key in ("dice", "tversky", "circle"):
        return True
    # A loss object reduces a whole batch to one number, and so may another axis than the last.
    return "reduction" in description.config or description.config.get("axis", -1) != -1
