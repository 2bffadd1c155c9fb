"""The formats that this release writes. docs/formats.md describes each."""

PICKLE_VERSION = 2
#: A state has this format if it leaves out frozen weights, so that earlier releases refuse it.
STATE_VERSION = 2
WHOLE_STATE_VERSION = 1


def check_version(version: int, newest: int = STATE_VERSION) -> None:
    """Refuse a stored net whose format is later than the `newest` that this release reads."""
    if version > newest:
        raise ValueError(
            f"This net was stored in format {version}, but this release reads formats up to "
            f"{newest}. Upgrade skorch_keras_accel."
        )
