"""The error of a fit whose numbers are no longer finite."""


class DivergenceError(ValueError):
    """The loss or the weights are no longer finite."""


def divergence(symptom: str, *, epoch: int, allow_nan: bool) -> DivergenceError:
    """Return the error for a symptom, which is the start of a sentence."""
    message = (
        f"{symptom} in epoch {epoch}. Likely causes: a learning rate that is too high, unscaled "
        "features or targets, a loss without a derivative at some point, or an overflow in fp16. "
        "Lower lr, scale the data, or clip the gradients."
    )
    if allow_nan:
        message += (
            " With allow_nan=True, the model or the loss must itself leave out or replace each NaN."
        )
    return DivergenceError(message)
