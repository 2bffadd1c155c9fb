"""The training state as plain data, and the file that holds it."""

#: Of pickles and state files alike. docs/saving.md describes each version.
FORMAT_VERSION = 1


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This net was stored in format {version}, but this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade skorch_keras_accel."
        )
