"""`vectorized`: a joblib backend that runs fits in greenlets and trains their nets together.

`backend` receives joblib's tasks, and `schedule` runs each until its net offers some steps as a
`member`. `stacker` groups the members that are alike. A `stack` copies the tensors of a group along
a new first axis, and runs the step that `batching` has vectorized over that axis. Each net then
takes its results. The net's side of this is `_engines/stacked.py`.
"""
