"""`KerasReplica`: one process's copy of a Keras model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace

import keras
import torch

from .._compat import keras as keras_compat
from .._keras import losses, own_updates, variables
from .._keras.model import FittedKerasModel
from .._keras.optimizer import KerasOptimizer
from .._storage.keras_model import serialization
from .._utils.modules import ParameterHolder, replaced
from .._utils.types import Params, Tensors
from .custom_metrics import CustomMetrics
from .group import Group
from .replica import Replica, StandIn

#: A large odd multiplier, which spreads the ranks evenly over the range of a seed.
SEED_SPREAD = 0x9E3779B1


class KerasReplica(Replica):
    """Does for Keras's seeds, batch norms, penalties and metrics what torch's do not need."""

    model: FittedKerasModel
    divisor_depends_only_on_y = False
    can_add_losses = True

    def __init__(self, model: FittedKerasModel) -> None:
        super().__init__(model)
        self._train_metrics = CustomMetrics(model)
        self._valid_metrics = CustomMetrics(model)
        self._metrics_of_pass = self._train_metrics

    def check_shareable(self) -> None:
        super().check_shareable()
        if self.model.has_own("get_metrics_result"):
            raise ValueError(
                f"{type(self.model.module).__name__} has its own get_metrics_result, which cannot "
                "be combined with several processes. Set num_processes=1, or use a keras.Metric "
                "that adds up over rows."
            )

    def process_settings(self) -> list[Callable[[], object]]:
        return [
            *super().process_settings(),
            partial(keras_compat.adopt_global_settings, keras_compat.global_settings()),
            partial(_set_distribution, serialization.serialize(keras_compat.distribution())),
        ]

    def after_broadcast(self) -> None:
        variables.refresh_copies(self.model.module)

    def all_modules(self) -> list[torch.nn.Module]:
        return [*keras_compat.all_layers(self.model.module), *self.model.torch_modules()]

    @contextmanager
    def own_randomness(self, data_parallel_rank: int) -> Iterator[None]:
        # Keras adds the step's number to a layer's seed, so two processes' must be far apart.
        offset = data_parallel_rank * SEED_SPREAD % 2**30
        states = keras_compat.seed_variables(self.model.module)
        seeds = [state.value.detach()[:1] for state in states]
        for seed in seeds:
            seed += offset
        try:
            yield
        finally:
            for seed in seeds:
                seed -= offset

    @contextmanager
    def using_moments(self, moments: Callable[..., Tensors]) -> Iterator[None]:
        with ExitStack() as undo:
            for layer in keras_compat.all_layers(self.model.module):
                if isinstance(layer, keras.layers.BatchNormalization):
                    method = keras_compat.moments_method(layer, moments)
                    undo.enter_context(replaced(layer, **method))
            yield

    def combining_updates(self, combine: own_updates.Combine) -> AbstractContextManager[object]:
        return own_updates.combining(self.model.module, combine)

    def penalty(self) -> float:
        with torch.no_grad():
            return float(losses.penalty(self.model.module))

    def added_loss(self) -> float:
        return float(losses.added_loss(self.model.module))

    def begin_pass(self, training: bool) -> None:
        self._metrics_of_pass = self._train_metrics if training else self._valid_metrics
        self._metrics_of_pass.begin_pass()

    def watches_next_step(self) -> bool:
        return self._metrics_of_pass.watches_next_step

    def measuring(self, group: Group, row_share: float) -> AbstractContextManager[object]:
        return self._metrics_of_pass.measuring(group, row_share)

    def read_metrics_from(self, totals: Tensors, read: Callable[[], Params]) -> Params:
        own_variables = self.model.module.metrics_variables
        if len(own_variables) != len(totals):  # This process has never had rows.
            return {}
        values = [total.to(self.model.placed_on) for total in totals]
        with keras.StatelessScope(list(zip(own_variables, values, strict=True))):
            return read()

    # A copy that accelerate has prepared

    def as_module(self, mode: str) -> torch.nn.Module:
        if mode != "DEEPSPEED" or isinstance(self.model.optimizer, KerasOptimizer):
            raise NotImplementedError(
                f"accelerate is set to its {mode} mode. Of such modes a Keras model can take only "
                "DeepSpeed's, with a torch optimizer such as optimizer=torch.optim.Adam."
            )
        learnable = variables.learnable(self.model.module).values()
        return ParameterHolder(variable.value for variable in learnable)

    @contextmanager
    def using_copy(self, prepared: torch.nn.Module, stand_in: StandIn) -> Iterator[None]:
        """The Keras model stays in the net, but its variables read the copy's parameters."""
        learnable = variables.learnable(self.model.module).values()
        with ExitStack() as undo:
            for variable, param in zip(learnable, prepared.parameters(), strict=True):
                source = SimpleNamespace(read=lambda param=param: param, write=param.detach().copy_)
                keras_compat.redirect(variable, source)
                undo.callback(keras_compat.redirect, variable, None)
            yield


def _set_distribution(serialized: Params | None) -> None:
    if serialized is not None:
        keras.distribution.set_distribution(serialization.deserialize(serialized))
