"""Parameters that a stored net lacks, because it was written before they existed."""

import inspect

from .._utils.introspection import package_of
from .._utils.types import Params

#: The parameters that every stored net has. Never add to this set. A later parameter gets its
#: default when an older pickle is loaded, and stays out of a checkpoint's name while it has that.
FIRST_PARAMETERS = frozenset(
    """
    accelerator batch_size callbacks callbacks__print_log__sink class_weight compile criterion
    dataset device engine gradient_accumulation_steps iterator_train iterator_valid layer lr
    max_epochs metrics mixed_precision module optimizer predict_nonlinearity random_state
    torch_load_kwargs train_split unwrap_after_train use_caching verbose warm_start
    """.split()  # noqa: SIM905
)


def added_parameters(cls: type) -> Params:
    """Return the later parameters of a net class, with their defaults."""
    added = {}
    for base in cls.__mro__:
        if package_of(base) != package_of(added_parameters) or "__init__" not in vars(base):
            continue
        for name, parameter in inspect.signature(vars(base)["__init__"]).parameters.items():
            if parameter.default is not parameter.empty and name not in FIRST_PARAMETERS:
                added[name] = parameter.default
    return added
