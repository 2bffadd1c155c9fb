"""The values that a fit's code names, but that the name of its checkpoint leaves out.

A checkpoint's file name ignores module attributes such as `config.DROPOUT`, private class constants
and callbacks' mutable globals. Their hashes are stored inside the file, since existing files would
not be found under another name.

A callback's list or dict may be a setting or a log, and its code does not always show which. A log
is known by changing during the fit. Its digest is then left out of the file, and so never compared.
"""

import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from sklearn.base import BaseEstimator

from .._utils.code_names import IMPORT, bindings_of, dotted_names, mentioned_names, variables_of
from .._utils.introspection import is_installed, is_installed_module, package_of
from .entry_paths import EntryPath, entry_paths
from .fingerprint import VALUELESS_MODULES, Simplify, fingerprint

#: A collection on which code calls one of these methods is a log, even if this fit does not log.
LOGGING_METHODS = ("append", "appendleft", "extend", "add")
#: A list or an array with more values than this is taken for data, and is hashed only once.
MAX_LOG_SIZE = 10_000
#: The entries of dicts and objects have their own digests down to this depth, as `CFG["a"]["b"]`.
MAX_DEPTH = 3

#: Hashes of values, by labels such as "config.DROPOUT" or "schedule:CFG.lr".
Digests = dict[str, str]
#: Returns the value that a name has at the moment.
Getter = Callable[[], object]


class UsersCode:
    """Collects the user's functions, classes and modules that a hash comes across.

    Attributes
    ----------
    found
        Those objects by id, in the order in which they were met.
    mentioned
        All names and strings in the code of those functions.
    """

    def __init__(self, simplify: Simplify) -> None:
        self.simplify = simplify
        self.found: dict[int, Any] = {}
        self.mentioned: set[str] = set()

    def noting(self, value: object) -> object:
        """Stand in for `simplify` in a hash."""
        self.note(value)
        return self.simplify(value)

    def note(self, value: object) -> None:
        if id(value) not in self.found and _is_users_code(value):
            self.found[id(value)] = value
            if isinstance(value, FunctionType):
                self.mentioned |= mentioned_names(value.__code__)


class NamedValues:
    """The digests that a fit's further values had at its start, less those of logs."""

    def __init__(self) -> None:
        self._digests: Digests = {}
        #: For each value that may yet turn out to be a log, a function that hashes it again.
        self._watched: dict[str, Callable[[], str]] = {}

    def find(self, *, code: UsersCode, callbacks_code: UsersCode) -> None:
        """Hash the values that the code of callbacks names, and those that other code names."""
        self._digests = {}
        self._watched = {}
        for label, digest, _ in _Search(code, is_of_callbacks=False).values():
            self._digests[label] = digest
        for label, digest, hash_again in _Search(callbacks_code, is_of_callbacks=True).values():
            self._digests[f"callbacks {label}"] = digest
            self._watched[f"callbacks {label}"] = hash_again

    def agree_with(self, stored: Digests) -> bool:
        """Tell whether a file's digests are ours. A file of an earlier release has none."""
        return all(self._digests.get(label, digest) == digest for label, digest in stored.items())

    def unchanged(self) -> Digests:
        """Return the digests for a file: of the values that the fit has not changed so far."""
        self.drop_changed()
        return dict(self._digests)

    def drop_changed(self) -> bool:
        """Forget the values that have changed, and tell whether there were any."""
        changed = [
            label
            for label, hash_again in self._watched.items()
            if hash_again() != self._digests[label]
        ]
        self._drop(changed)
        return bool(changed)

    def drop_known_logs(self, stored: Digests | None) -> None:
        """Forget the values that the run which is being resumed has found to be logs."""
        if stored is not None:
            self._drop([label for label in self._watched if label not in stored])

    def _drop(self, labels: list[str]) -> None:
        for label in labels:
            del self._digests[label]
            del self._watched[label]


class _Search:
    """Hashes what some code names, then what the code in those values names, and so on."""

    def __init__(self, code: UsersCode, *, is_of_callbacks: bool) -> None:
        self.code = code
        self.is_of_callbacks = is_of_callbacks
        #: The functions whose globals the key has in full, by id.
        self.in_key = set() if is_of_callbacks else set(code.found)
        self.log_ids: set[int] = set()
        #: The modules that code passes on or hands to `getattr`, and of which it may read anything.
        self.whole_module_ids: set[int] = set()
        #: Large values with their digests, by id.
        self.data: dict[int, tuple[object, str]] = {}

    def values(self) -> Iterator[tuple[str, str, Callable[[], str]]]:
        """Yield the label of each value, its digest, and a function that hashes it again."""
        getters: dict[str, Getter] = {}
        digests: Digests = {}
        n_found = None
        # Hashing a value may find more code, which may mention more of a module's names.
        while n_found != len(self.code.found):
            n_found = len(self.code.found)
            for label, getter in list(self._places()):
                if label not in getters and id(getter()) not in self.log_ids:
                    getters[label] = getter
                    digests[label] = self._first_digest(label, getter)

        for label, getter in getters.items():
            if id(getter()) not in self.log_ids:
                yield label, digests[label], partial(self._digest, getter)

    # Where the values are

    def _places(self) -> Iterator[tuple[str, Getter]]:
        found = list(self.code.found.values())
        for function in found:
            if isinstance(function, FunctionType):
                self._note_uses(function)

        n_uses: Counter[str] = Counter()
        for owner in found:
            name = owner.__name__
            # Two lambdas, or two closures from one factory, have the same name.
            prefix = f"{name}#{n_uses[name]}" if n_uses[name] else name
            n_uses[name] += 1
            for suffix, getter in self._places_in(owner):
                paths = self._paths_read(owner, suffix)
                yield from self._parts_read(prefix + suffix, getter, paths)

    def _note_uses(self, function: FunctionType) -> None:
        """Note the modules that a function uses, and the collections that it logs to."""
        variables = variables_of(function)
        for value in variables.values():
            if isinstance(value, ModuleType):
                self.code.note(value)

        bindings = bindings_of(function)
        for name in dotted_names(function):
            value = bindings[name]
            if name.startswith(IMPORT):
                self.code.note(_top_level_package(value))  # This is what `import a.b` binds.
            elif isinstance(value, ModuleType):
                self.whole_module_ids.add(id(value))
            elif isinstance(value, list | set | deque) and name.split(".")[-1] in LOGGING_METHODS:
                self.log_ids.add(id(value))

    def _places_in(self, owner: Any) -> Iterator[tuple[str, Getter]]:
        """Yield the variables of a function, and the attributes of it, a class or a module."""
        if isinstance(owner, FunctionType) and id(owner) not in self.in_key:
            for name in variables_of(owner):
                # A module that is imported only as the function runs has no value yet.
                if not name.startswith(IMPORT):
                    yield f":{name}", partial(_variable, owner, name)

        for name in list(vars(owner)):
            is_read = name in self.code.mentioned or id(owner) in self.whole_module_ids
            is_in_class_hash = isinstance(owner, type) and not name.startswith("_")
            if is_read and not name.endswith("__") and not is_in_class_hash:
                yield f".{name}", partial(_entry, partial(vars, owner), name)

    def _paths_read(self, owner: object, suffix: str) -> list[EntryPath]:
        """Return what callbacks read of a function's variable or of a module's attribute."""
        if not self.is_of_callbacks:
            return []
        if suffix.startswith(":"):
            readers = [owner]
        elif isinstance(owner, ModuleType) and id(owner) not in self.whole_module_ids:
            readers = list(self.code.found.values())
        else:
            return []
        functions = [reader for reader in readers if isinstance(reader, FunctionType)]
        name = suffix[1:]
        return [path for function in functions for path in entry_paths(function.__code__, name)]

    def _parts_read(
        self, label: str, getter: Getter, paths: list[EntryPath]
    ) -> Iterator[tuple[str, Getter]]:
        """Yield only the entries on the paths, or else the whole value if code may read more."""
        value = getter()
        if not paths or not all(path and _is_plain_entry(value, path[0]) for path in paths):
            yield from self._with_entries(label, getter, depth=0)
            return

        # Another run may have lacked an entry and hashed the whole. Its file must not agree.
        yield label, lambda: "by its entries"
        for name in sorted({path[0] for path in paths}):
            further = [path[1:] for path in paths if path[0] == name]
            yield from self._parts_read(f"{label}.{name}", partial(_entry, getter, name), further)

    def _with_entries(self, label: str, getter: Getter, depth: int) -> Iterator[tuple[str, Getter]]:
        """Yield a value, and those of its entries that code mentions.

        One dict may hold both settings and logs. The whole then changes, but a setting does not.
        """
        yield label, getter
        value = getter()
        if not self.is_of_callbacks or depth == MAX_DEPTH or not _may_be_setting(value):
            return
        is_installed_class = isinstance(value, type) and is_installed(value)
        if isinstance(value, FunctionType | ModuleType) or is_installed_class:
            return
        for name in sorted(self.code.mentioned.intersection(_entries(value))):
            entry = partial(_entry, getter, name)
            yield from self._with_entries(f"{label}.{name}", entry, depth + 1)

    # Hashing them

    def _first_digest(self, label: str, getter: Getter) -> str:
        try:
            return self._digest(getter)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"ResumeCheckpoint cannot tell this fit from others: {label} cannot be hashed. "
                "Replace it with plain data, or remove the callback."
            ) from error

    def _digest(self, getter: Getter) -> str:
        return fingerprint(getter(), self._simplified, follow_mutable=False)

    def _simplified(self, value: Any) -> object:
        if self.is_of_callbacks and not _may_be_setting(value):
            return [type(value).__name__]

        self.code.note(value)
        if isinstance(value, FunctionType) and id(value) in self.code.found:
            # The values that the function names have digests of their own.
            return [value.__code__, value.__defaults__, value.__kwdefaults__]

        if self.is_of_callbacks and _is_large(value):
            if id(value) not in self.data:
                digest = fingerprint(value, self.code.simplify, follow_mutable=False)
                self.data[id(value)] = (value, digest)
            _, digest = self.data[id(value)]
            return [digest]
        return self.code.simplify(value)


def _variable(function: FunctionType, name: str) -> object:
    return variables_of(function)[name]


def _entry(get_holder: Getter, name: str) -> object:
    return _entries(get_holder()).get(name)


def _entries(holder: object) -> Mapping[Any, object]:
    return holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})


def _is_plain_entry(holder: object, name: str) -> bool:
    """Tell a stored value from a method or a property, which may read the holder's other values."""
    if isinstance(holder, type | FunctionType | ModuleType) or not _may_be_setting(holder):
        return False
    is_stored = type(holder) is dict or name in _entries(holder)
    return is_stored and not hasattr(type(holder), name)


def _top_level_package(module: object) -> object:
    if not isinstance(module, ModuleType):
        return None
    return sys.modules.get(module.__name__.partition(".")[0])


def _is_users_code(value: object) -> bool:
    if isinstance(value, ModuleType):
        return not is_installed_module(value)
    return isinstance(value, FunctionType | type) and not is_installed(value)


def _may_be_setting(value: object) -> bool:
    """Tell a value that may set what a callback does from a model, a logger or a progress bar."""
    cls = type(value)
    if isinstance(value, torch.nn.Module | BaseEstimator) or package_of(cls) in VALUELESS_MODULES:
        return False
    if isinstance(value, type) or not is_installed(cls):
        return True
    if package_of(cls) in sys.stdlib_module_names:
        return package_of(cls) != "os"  # The environment differs between runs.

    # Of a library's objects, only data and configurations count, such as a Keras schedule.
    is_container = isinstance(value, Mapping | list | tuple | torch.Tensor)
    is_data = is_container or package_of(cls) in ("numpy", "pandas")
    return is_data or is_dataclass(value) or hasattr(cls, "get_config")


def _is_large(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return len(value) > MAX_LOG_SIZE
    shape = getattr(value, "shape", None) if hasattr(type(value), "__array__") else None
    return isinstance(shape, tuple) and None not in shape and math.prod(shape) > MAX_LOG_SIZE
