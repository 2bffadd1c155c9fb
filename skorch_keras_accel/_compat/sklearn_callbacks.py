"""Private API of scikit-learn: where an estimator keeps its callbacks, and how they get metadata.

scikit-learn 1.9 hands every callback the sample weights. From 1.10 on, callbacks take part in
metadata routing.
"""

from collections.abc import Mapping
from typing import Any

from sklearn.callback import CallbackContext, CallbackSupportMixin, with_callbacks
from sklearn.utils.metadata_routing import MetadataRouter

#: The attribute in which `set_callbacks` keeps its arguments.
CALLBACKS = "_skl_callbacks"
#: The attributes that an estimator has only during a fit. A meta-estimator sets the first.
FIT_ATTRIBUTES = ("_parent_callback_ctx", "_callback_fit_ctx", "_skl_callbacks_to_teardown")
ROUTES_METADATA = hasattr(CallbackSupportMixin, "_add_callback_routing")


def callbacks_in(attributes: Mapping[str, Any]) -> list[Any]:
    """Return the callbacks among an estimator's attributes: its own, and a meta-estimator's."""
    return list(attributes.get(CALLBACKS, ()))


def set_up(estimator: Any, max_subtasks: int) -> CallbackContext:
    """Call `setup` on an estimator's callbacks, and return the context of its fit."""
    return estimator._init_callback_context(max_subtasks=max_subtasks)


@with_callbacks
def tear_down(estimator: Any) -> None:
    """Call `teardown` on the callbacks that were set up. The decorator does that on returning."""


def add_routes(estimator: Any, router: MetadataRouter) -> MetadataRouter:
    """Add the routes from an estimator's `fit` and `partial_fit` to its callbacks, if any."""
    if ROUTES_METADATA and CALLBACKS in vars(estimator):
        return estimator._add_callback_routing(router)
    return router


def routed_to_hooks(estimator: Any, metadata: dict[str, Any]) -> Mapping[str, dict[str, Any]]:
    """Return what the callbacks request of some metadata, by the name of the hook."""
    router = add_routes(estimator, MetadataRouter(owner=estimator))
    return router.route_params(caller="fit", params=metadata)["callback"]
