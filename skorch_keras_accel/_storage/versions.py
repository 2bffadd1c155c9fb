"""The formats that this release writes. docs/formats.md describes each."""

PICKLE_VERSION = 2
#: A state has this format if it leaves out frozen weights, so that earlier releases refuse it.
PARTIAL_STATE_VERSION = 2
WHOLE_STATE_VERSION = 1
#: A pickle or a state has this format if its raw table has dates or columns that are left out.
#: Earlier releases would take what is stored of such a column for its categories.
CONVERSIONS_VERSION = 3
#: A pickle or a state has this format if its model has further optimizers, as in a list or a dict.
#: Earlier releases would train on without their state.
FURTHER_OPTIMIZERS_VERSION = 4
NEWEST_VERSION = FURTHER_OPTIMIZERS_VERSION


def check_version(version: int) -> None:
    """Refuse a stored net whose format is later than those that this release reads."""
    if version > NEWEST_VERSION:
        raise ValueError(
            f"This net was stored in format {version}, but this release reads formats up to "
            f"{NEWEST_VERSION}. Upgrade skorch_keras_accel."
        )
