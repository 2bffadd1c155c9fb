"""`EMA`: an exponential moving average of the weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from skorch import NeuralNet

from .._callbacks.traits import OwnCallback, Traits
from .._fit.running import running_fit
from .._utils import disk
from .._utils.types import Params, Tensors

#: A copy of each learnable weight, or None in place of a frozen one.
Copies = list[torch.Tensor | None]


class EMA(OwnCallback):
    """Validate and predict with a moving average of the weights; train on from the raw ones.

    The average starts at the weights of the first update, and moves once per update: not in the
    middle of an accumulation window, and not on a step that a GradScaler skips. The module holds
    it from the end of an epoch's training until the next epoch begins, and so after `fit`.

    A frozen weight has no average. It gets one when it is unfrozen, which starts at its value.

    Parameters
    ----------
    decay : float or callable, default=0.999
        The share of the old average that each update keeps. A function gets the number of earlier
        updates, and returns that share.

    Attributes
    ----------
    average_ : list of torch.Tensor or None
        The averaged weights, or None before the first update. A frozen weight's entry is None.
    raw_ : list of torch.Tensor or None
        The raw weights, while the module holds the average. A frozen weight's entry is None.
    n_updates_ : int
        How often the average has moved.

    Notes
    -----
    The average covers the trainable weights, but not batch-norm statistics, and takes two more
    copies of them. `partial_fit` goes on from the raw weights too. A weight that you have frozen or
    set since the last fit keeps the value that it has.

    A Keras optimizer's `use_ema` is another thing, and works as in Keras: its average replaces the
    weights when the fit ends.
    """

    n_updates_ = 0
    average_: Copies | None
    raw_: Copies | None
    #: The positions of the weights that got their raw values back as this epoch began.
    _restored_: Sequence[int] = ()
    # EMA is called first, so that other callbacks see the averaged weights.
    _order = -1

    def __init__(self, decay: float | Callable[[int], float] = 0.999) -> None:
        self.decay = decay

    def initialize(self) -> "EMA":
        """Check `decay`, and forget the average.

        Returns
        -------
        self : EMA
            This callback.
        """
        self.n_updates_ = 0
        self._current_decay()
        self.average_ = None
        self.raw_ = None
        return self

    def _current_decay(self) -> float:
        decay = self.decay(self.n_updates_) if callable(self.decay) else self.decay
        if not isinstance(decay, float | int) or not 0 <= decay < 1:
            raise ValueError(f"EMA's decay must be at least 0 and below 1, got {decay!r}.")
        return decay

    def state_dict(self) -> Params:
        """Return the state to save with the net.

        Returns
        -------
        state : dict
            The attributes, under "average", "raw" and "n_updates". The tensors are not copied.
        """
        return {"average": self.average_, "raw": self.raw_, "n_updates": self.n_updates_}

    def load_state_dict(self, state: Params) -> None:
        """Restore the average and the raw weights.

        Parameters
        ----------
        state : dict
            What `state_dict` returned.
        """
        self.average_ = state.get("average")
        self.raw_ = state.get("raw")
        self.n_updates_ = state.get("n_updates", 0)

    def __getstate__(self) -> Params:
        state = {name: value for name, value in vars(self).items() if name != "_params_"}
        for name in ("average_", "raw_"):
            if state.get(name) is not None:
                state[name] = [None if copy is None else copy.cpu() for copy in state[name]]
        return state

    @torch.no_grad()
    def on_epoch_begin(self, net: NeuralNet, **kwargs: object) -> None:
        """Put the raw weights back into the module, so that training goes on from them.

        If a weight has been given another value meanwhile, its average restarts from that value.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is training.
        **kwargs : dict
            The hook's other arguments, which are ignored.
        """
        params = _learnable_params(net)
        self._params_ = params
        self._restored_ = []
        if self.average_ is None:
            return

        if not _belong_to(self.average_, params):
            self.initialize()  # The module has been built anew.
            return

        self.average_ = [
            None if average is None else average.to(param.device)
            for average, param in zip(self.average_, params, strict=True)
        ]
        if self.raw_ is not None:
            self._restored_ = _restore_raw(params, averages=self.average_, raw=self.raw_)
            self.raw_ = None

    def on_batch_begin(self, net: NeuralNet, training: bool = True, **kwargs: object) -> None:
        """Put the average into the module before a validation batch.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is training.
        training : bool, default=True
            Whether the batch is for training, as opposed to validation.
        **kwargs : dict
            The hook's other arguments, which are ignored.
        """
        if not training:
            self._use_average(net)
            return
        if self.average_ is None:
            return

        # A callback such as `Freezer` may have frozen a weight since the epoch began. That weight
        # gets its average back, which is the value that the user last saw.
        for position in self._restored_:
            param = self._params_[position]
            average = self.average_[position]
            if average is not None and not param.requires_grad:
                disk.assign(param, average)
                self.average_[position] = None
        self._restored_ = ()

        _start_averages(self.average_, self._params_)

    @torch.no_grad()
    def on_batch_end(self, net: NeuralNet, training: bool = True, **kwargs: object) -> None:
        """Move the average towards the weights, if this batch has updated them.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is training.
        training : bool, default=True
            Whether the batch is for training, as opposed to validation.
        **kwargs : dict
            The hook's other arguments, which are ignored.
        """
        if not training:
            return
        fit = running_fit(net)
        if fit is not None and not fit.progress.updated:
            return

        if self.average_ is None:
            self.average_ = [None] * len(self._params_)
        _start_averages(self.average_, self._params_)
        decay = self._current_decay()
        for average, param in zip(self.average_, self._params_, strict=True):
            if average is not None:
                average.lerp_(param, 1 - decay)
        self.n_updates_ += 1

    def on_epoch_end(self, net: NeuralNet, **kwargs: object) -> None:
        """Put the average into the module, if validation has not already done so.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is training.
        **kwargs : dict
            The hook's other arguments, which are ignored.
        """
        self._use_average(net)

    def on_train_end(self, net: NeuralNet, **kwargs: object) -> None:
        """Leave the average in the module, so that the fitted net predicts with it.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is training.
        **kwargs : dict
            The hook's other arguments, which are ignored.
        """
        self._use_average(net)

    def _traits(self, assumed: Traits) -> Traits:
        return assumed.leaving_model_alone()

    def _after_fit(self, net: NeuralNet) -> None:
        self._use_average(net)

    def _follow(self, params: Tensors, converters: list[Callable[[Any], Any]]) -> None:
        """Keep the copies in the form of the weights, when those are sharded or gathered."""
        self._params_ = params
        for copies in (self.average_, self.raw_):
            if not copies:
                continue
            for position, convert in enumerate(converters):
                if copies[position] is not None:
                    copies[position] = convert(copies[position])

    @torch.no_grad()
    def _use_average(self, net: NeuralNet) -> None:
        """Put the average into the module and set the raw weights aside, unless that is done."""
        if self.average_ is None or self.raw_ is not None:
            return

        params = _learnable_params(net)
        if not _belong_to(self.average_, params):
            self.initialize()  # A callback has added weights, as `enable_lora` does.
            return

        pairs = list(zip(params, self.average_, strict=True))
        self.raw_ = [None if average is None else disk.copy(param) for param, average in pairs]
        for param, average in pairs:
            if average is not None:
                disk.assign(param, average)


def _learnable_params(net: NeuralNet) -> Tensors:
    return [param for _, param in net.get_all_learnable_params()]


def _belong_to(averages: Copies, params: Tensors) -> bool:
    """Tell whether some averages have the number and the shapes of the weights."""
    if len(averages) != len(params):
        return False
    pairs = zip(averages, params, strict=True)
    return all(average is None or average.shape == param.shape for average, param in pairs)


def _start_averages(averages: Copies, params: Tensors) -> None:
    """Give each weight that trains, and has no average yet, its present value as one."""
    for position, average in enumerate(averages):
        if average is None and params[position].requires_grad:
            averages[position] = disk.copy(params[position])


def _restore_raw(params: Tensors, *, averages: Copies, raw: Copies) -> list[int]:
    """Give the weights their raw values back, and return the positions of those that got them."""
    restored = []
    for position, (param, average, raw_value) in enumerate(zip(params, averages, raw, strict=True)):
        if average is None or raw_value is None:
            continue
        if not param.requires_grad:  # A weight that has been frozen stays as the user saw it.
            averages[position] = None
        elif torch.equal(param, average):
            disk.assign(param, raw_value)
            restored.append(position)
        else:
            # The user has set this weight, and means training to go on from its new value.
            disk.assign(average, param)
    return restored
