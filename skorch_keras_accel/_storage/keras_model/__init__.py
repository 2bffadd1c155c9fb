"""Turns Keras models and other Keras objects into plain data, and back.

Start with `serialization`. It defines the stored form of each kind of object, and takes its parts
from `blueprint`, `adaptations`, `patches`, `optimizers`, `distributions` and `references`.

State files and `save_params` hold no model, only values to load into one. `layer_state`,
`layer_values`, `compilation` and `params_file` collect those values.
"""
