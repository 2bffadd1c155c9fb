"""`vectorized`: a joblib backend that runs fits in greenlets and trains their nets together.

`backend` receives joblib's tasks, and `schedule` runs each until its net offers some batches to
train on. `stacker` groups the nets that are alike. A `stack` copies the tensors of a group along a
new first axis, runs the step that `batching` has vectorized over that axis, and copies them back.
"""
