"""`ResumeCheckpoint`: a fit that survives being killed."""

import copy
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from skorch import NeuralNet
from torch.utils.data import DataLoader

from .._callbacks.traits import OwnCallback, Traits
from .._fit.arguments import FitData
from .._fit.running import RunningFit, running_fit
from .._storage.checkpoint_key import checkpoint_key
from .._storage.contents import Contents, is_in_memory, restoring_generators
from .._storage.files import read_entries, read_state, write_state
from .._storage.fingerprint import plain_fingerprint
from .._storage.runs import Choice, Runs
from .._storage.stored_model import Digests
from .._utils.endless import may_be_endless
from .._utils.epoch_hooks import has_epoch_hooks
from .._utils.modules import replaced
from .._utils.seeding import Stream, seeded
from .._utils.types import Params

#: A dataset's hooks are tried for this many epochs, since two shuffles may agree by chance.
N_TRIAL_EPOCHS = 16


class ResumeCheckpoint(OwnCallback):
    """Save the training state after each epoch, and go on from it when the same fit runs again.

    The fit then ends as an unbroken one would have, after `max_epochs` epochs in all. Each file
    is named by a hash of the net's settings and data, so any number of nets can share a directory,
    and a changed setting starts a new run. Only a higher `max_epochs` extends an earlier one.

    A fit also starts anew if the net starts from other weights or with other frozen layers, or if a
    dataset gives other rows. To know that, a dataset is read once before training. A net without
    `random_state` resumes only a run that was cut off, so the members of an ensemble differ.

    A large frozen base is left out of the file if a new net with the same parameters has it too. To
    know that, the module is built once more after the first epoch.

    With `steps_per_epoch`, a resumed fit finds its place by loading the earlier run's batches
    again. Where those could differ, the fit is refused: for data that may be endless, for a loader
    with its own `torch.Generator`, and for a dataset or a sampler that your callbacks may change.

    The earlier batches are also loaded again for a `PyDataset` that has `on_epoch_begin` or
    `on_epoch_end`, so that it shuffles as it did. If it does not, resuming is refused, unless the
    hooks shuffle without a seed, so that no two runs would have the same order anyway.

    Parameters
    ----------
    dirname : str or path-like
        Where the files go. It is created if need be, and nothing in it is ever cleaned up but
        half-written files.

    Attributes
    ----------
    path_ : pathlib.Path
        The file of the latest fit.

    Notes
    -----
    These tell fits apart:

    - Your functions and classes, by their code and the globals that they use, also those of your
      own modules, such as `config.DROPOUT`. A global that differs on each run, such as a start
      time, prevents resuming.
    - Your callbacks, in the same way. Their logs do not count: a list that they append to, and
      whatever changes during the fit. Nor does a model or a logger among their globals.
    - Installed packages, by name and not by version.
    - A dataset, by its attributes and all its items. A part of an item that differs each time it is
      read, as after augmentation with a generator of its own, is left out.
    - The net as it starts: its weights unless they are fresh random ones, which of them are frozen,
      its optimizer's state, and changes to `module_`.
    - A model instance, by its weights too, so seed them. Otherwise the fit warns and starts anew.
    - Any other value, by what `pickle` would store, without locks, open files and loggers. One that
      cannot be hashed is refused by name.

    A net without `random_state` also extends a shorter run, but never takes one that another
    process is working on.

    A frozen base is left out by the rules of `save_state`, if that saves at least 1 MiB and a
    quarter of the weights. The base is hashed after each epoch, and a weight that changes is in the
    file from then on. With skorch's `Checkpoint(load_best=True)` the file includes the base, within
    a copy of that callback's files. With `EarlyStopping` it does not.
    """

    # This callback goes last, so that it saves what the other callbacks have done in the epoch.
    _order = 1

    def __init__(self, dirname: str | os.PathLike[str]) -> None:
        self.dirname = dirname

    def on_train_begin(self, net: NeuralNet, **kwargs: object) -> None:
        """Load the checkpoint of this fit, if an earlier run has left one.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is being fitted.
        **kwargs
            The hook's other arguments, which are not used.
        """
        fit = _fit_of(net)
        data = _data_of(fit)
        role = fit.callbacks.role
        if fit.plan.steps_per_epoch is not None:
            _check_place_can_be_found(net, fit, data)

        # The first process chooses and reads the files, so other machines need not see them.
        # Any that writes needs the named values that are found with the key.
        key = checkpoint_key(net, fit, data) if role.is_first or role.writes else ""
        if role.writes:
            Path(self.dirname).mkdir(parents=True, exist_ok=True)

        datasets = data.datasets()
        choice = Choice(resume_from=None, write_to=Path())
        with restoring_generators(datasets):
            contents = [Contents(dataset, fit.strategy.group) for dataset in datasets]
            self._identity_["data"] = [content.digests for content in contents]
            if role.is_first:
                self._warn_of_other_start(net, key)
                choice = self._choose_files(net, fit, key, contents)

        file_name = fit.strategy.from_first("a checkpoint's name", choice.write_to.name)
        self.path_ = Path(self.dirname) / file_name
        if role.writes:
            self._remove_half_written_files()

        state = fit.strategy.read_checkpoint(choice.resume_from)
        if state is not None:
            _resume(net, fit, state, datasets)
            _repeat_epoch_hooks(net, fit, data, state)

    def _traits(self, assumed: Traits) -> Traits:
        return replace(assumed, affects_result=False)

    def _after_initialize(self, weight_digests: Callable[[], list[str]]) -> None:
        self._initial_weights_ = weight_digests()

    def _before_fit(self, net: NeuralNet) -> None:
        initial_weights = vars(self).get("_initial_weights_", [])
        self._identity_ = _fit_of(net).identity.describe_start(initial_weights)

    def _warn_of_other_start(self, net: NeuralNet, key: str) -> None:
        """Warn if only the initial weights keep a new net from resuming a checkpoint."""
        directory = Path(self.dirname)
        settings_hash = key.partition("-")[0]
        has_same_settings = any(directory.glob(f"{settings_hash}-*.safetensors"))
        has_same_start = any(directory.glob(f"{key}-*.safetensors"))
        if has_same_settings and not has_same_start and not net.history:
            warnings.warn(
                f"{directory} has a checkpoint for these settings and data, but from other "
                "initial weights, so this fit starts anew. To resume, seed the weights of the "
                "module instance, or pass a class or build function as `module`.",
                stacklevel=2,
            )

    def _choose_files(
        self, net: NeuralNet, fit: RunningFit, key: str, contents: list[Contents]
    ) -> Choice:
        """Return the checkpoint to resume, if any, and the path to write to."""

        def is_same_fit(earlier: Params) -> bool:
            pairs = zip(contents, earlier["data"], strict=True)
            has_same_data = all(content.may_equal(digests) for content, digests in pairs)
            return has_same_data and fit.identity.is_same_start(self._identity_, earlier)

        runs = Runs(Path(self.dirname), key, epochs=fit.progress.epochs, seed=fit.seed())
        if net.random_state is None:
            return runs.choose_unseeded(is_same_fit, locks=fit.resources)
        return runs.choose_seeded(is_same_fit)

    def _remove_half_written_files(self) -> None:
        for leftover in self.path_.parent.glob(f"{self.path_.name}.*.tmp"):
            leftover.unlink(missing_ok=True)

    def on_epoch_end(self, net: NeuralNet, **kwargs: object) -> None:
        """Replace the checkpoint by the net's current state.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is being fitted.
        **kwargs
            The hook's other arguments, which are not used.
        """
        fit = _fit_of(net)
        # An epoch that stops the fit early is not saved. A resumed fit runs that epoch again, and
        # so stops at the same point.
        if fit.model.wants_stop():
            return
        first_batches = _first_batch_digests(fit, _data_of(fit))
        role = fit.callbacks.role
        if not role.writes:
            # Under a launcher, a build function may wait for all ranks, so all must call it.
            if role.worker is None and fit.identity.frozen.may_be_worth_leaving_out():
                fit.identity.frozen.as_built()
            return

        frozen = self._frozen_to_leave_out(fit)
        with replaced(fit.model, left_out=frozen):
            state = net.state_dict()
        identity = self._identity_ | {"named": fit.identity.named_values.unchanged()}
        state["set_callbacks"] = fit.callbacks.sklearn_states()
        if frozen:
            identity = identity | {"left_out": list(frozen.values())}
        if first_batches:
            identity = identity | {"first_batches": first_batches}

        generators = _generators(net, _data_of(fit).datasets())
        generator_states = {name: generator.get_state() for name, generator in generators.items()}
        write_state(state | {"identity": identity, "generators": generator_states}, self.path_)

    def _frozen_to_leave_out(self, fit: RunningFit) -> Digests:
        """Return the weights that both a new net and another run of this fit start with."""
        frozen = fit.identity.frozen
        if not frozen.may_be_worth_leaving_out():
            return {}
        unchanged = frozen.unchanged()
        at_start = set(self._identity_["weights"])
        digests = {name: digest for name, digest in unchanged.items() if digest in at_start}
        return digests if frozen.is_worth_leaving_out(digests) else {}

    def on_train_end(self, net: NeuralNet, **kwargs: object) -> None:
        """Note in the checkpoint what callbacks have logged since, and that an unseeded fit ended.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is being fitted.
        **kwargs
            The hook's other arguments, which are not used.
        """
        fit = _fit_of(net)
        if not fit.callbacks.role.writes or not self.path_.exists():
            return

        updates: Params = {}
        was_interrupted = fit.progress.interrupt is not None
        if net.random_state is None and not was_interrupted:
            updates["is_finished"] = True  # Such a run is not resumed.

        named_values = fit.identity.named_values
        if named_values.drop_changed():
            identity = read_entries(self.path_, "identity").get("identity")
            if identity is not None:
                updates["identity"] = identity | {"named": named_values.unchanged()}

        if updates:
            state = read_state(self.path_, to_disk=fit.model.is_on_disk())
            write_state(state | updates, self.path_)


def _fit_of(net: NeuralNet) -> RunningFit:
    fit = running_fit(net)
    if fit is None:
        raise ValueError("ResumeCheckpoint works only in the fit of a net with AccelerateMixin.")
    return fit


def _data_of(fit: RunningFit) -> FitData:
    if fit.data is None:
        raise ValueError("ResumeCheckpoint works in fit and partial_fit, not in fit_loop alone.")
    return fit.data


def _check_place_can_be_found(net: NeuralNet, fit: RunningFit, data: FitData) -> None:
    """Refuse a fit with `steps_per_epoch` whose batches another run could not be sure to repeat."""
    train = data.datasets()[0] if data.split is None else data.split(fit.seed())[0]
    if may_be_endless(train):
        raise ValueError(
            "ResumeCheckpoint reads all data to tell this fit from others, but with "
            "steps_per_epoch these data may be endless. Pass a dataset that has a length and an "
            "index, or go on from a file of save_state with load_state and partial_fit."
        )

    # The batches are loaded again without the hooks, in which code may have called `set_epoch`.
    loader_options = net.get_params_for("iterator_train")
    has_own_order = net.iterator_train is not DataLoader or any(
        loader_options.get(name) is not None for name in ("sampler", "batch_sampler")
    )
    has_own_dataset = not all(map(is_in_memory, data.datasets()))
    if fit.plan.may_change_data() and (has_own_order or has_own_dataset):
        raise ValueError(
            "ResumeCheckpoint cannot find its place in the data with steps_per_epoch, since a "
            "callback or a hook of yours may change the dataset or the sampler between epochs. "
            "Remove that, or set steps_per_epoch=None."
        )

    # A checkpoint has a generator's state at the end of an epoch, not as it drew the order of rows.
    generators = _generators(net, data.datasets())
    if generators:
        raise ValueError(
            "ResumeCheckpoint cannot be combined with both steps_per_epoch and the torch.Generator "
            f"of {min(generators)}. Remove the generator, since random_state seeds the loaders."
        )


def _resume(net: NeuralNet, fit: RunningFit, state: Params, datasets: list[object]) -> None:
    """Load a checkpoint into the net and the user's generators, and count its epochs as done."""
    epochs_before = len(net.history)
    net.load_state_dict(state)
    fit.progress.resumed_epochs = len(net.history) - epochs_before
    fit.identity.named_values.drop_known_logs(state.get("identity", {}).get("named"))
    fit.callbacks.restore_sklearn_states(state.get("set_callbacks", {}))

    generator_states = state.get("generators", {})
    for name, generator in _generators(net, datasets).items():
        if name in generator_states:
            generator.set_state(generator_states[name])


def _repeat_epoch_hooks(net: NeuralNet, fit: RunningFit, data: FitData, state: Params) -> None:
    """Bring a `PyDataset` that changes between epochs to where the earlier run has left it.

    The batches are loaded too, since they may draw from the same generators as the hooks.
    """
    n_resumed = fit.progress.resumed_epochs
    if data.split is None or n_resumed >= fit.progress.epochs or not _changing_datasets(fit, data):
        return

    train, valid = data.split(fit.seed())
    loaders = [net.get_iterator(train, training=True)]
    if valid is not None:
        loaders.append(net.get_iterator(valid, training=False))
    for epoch in range(len(net.history) - n_resumed, len(net.history)):
        with seeded(fit.seed(), Stream.EPOCH, epoch):
            for _ in chain.from_iterable(loaders):
                pass

    earlier = state["identity"].get("first_batches")
    now = _first_batch_digests(fit, data)
    has_changed = earlier not in (None, now)
    if not has_changed:
        return

    # A batch that differs each time it is read says nothing of the order.
    is_repeatable = now == _first_batch_digests(fit, data)
    if is_repeatable and not any(map(_shuffles_unseeded, _changing_datasets(fit, data))):
        raise ValueError(
            "ResumeCheckpoint has called the PyDataset's epoch hooks again, but its rows are not "
            "as the earlier run left them. Shuffle with a seeded generator of the dataset's own, "
            "or go on from the checkpoint with load_state and partial_fit."
        )


def _shuffles_unseeded(dataset: Any) -> bool:
    """Tell whether the hooks put two copies of a dataset in different orders, despite one seed."""

    def orders_of_a_copy() -> list[str]:
        twin = copy.deepcopy(dataset)
        digests = []
        with seeded(0):
            for _ in range(N_TRIAL_EPOCHS):
                twin.on_epoch_begin()
                digests.append(plain_fingerprint(twin[0]))
                twin.on_epoch_end()
        return digests

    try:
        return orders_of_a_copy() != orders_of_a_copy()
    except TypeError:  # The dataset cannot be copied, as when it holds an open file.
        return False


def _changing_datasets(fit: RunningFit, data: FitData) -> list[Any]:
    if fit.plan.steps_per_epoch is not None:  # `FixedEpochs` loads the earlier batches again.
        return []
    return [dataset for dataset in data.datasets() if has_epoch_hooks(dataset)]


def _first_batch_digests(fit: RunningFit, data: FitData) -> list[str]:
    """Hash the first batch of each dataset that has epoch hooks, which shows its present order."""
    digests = []
    for dataset in _changing_datasets(fit, data):
        with seeded(0), restoring_generators([dataset]):
            digests.append(plain_fingerprint(dataset[0]))
    return digests


def _generators(net: NeuralNet, datasets: list[object]) -> dict[str, torch.Generator]:
    """Return the torch generators that the user has given to a loader or to its sampler."""
    given = net.get_params(deep=False)
    for position, dataset in enumerate(datasets):
        given[f"dataset {position}"] = dataset

    generators = {}
    for name, value in given.items():
        generator = getattr(value, "generator", value)
        if isinstance(generator, torch.Generator):
            generators[name] = generator
    return generators
