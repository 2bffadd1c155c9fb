"""A replay reuses memory, but changes no input, no constant and no value that is still needed."""

from skorch_keras_accel._tracing.graph import assemble
from skorch_keras_accel._tracing.recorder import record

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

OPERATIONS = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.mm,
    lambda a, b: a / (b.abs() + 1),
    lambda a, _: -a,
    lambda a, _: a.relu(),
    lambda a, _: a.T,
    lambda a, _: a[0].expand(3, 3),
    lambda a, _: a + a.T,
    lambda a, _: torch.ones(3, 3) + a,
    lambda a, b: (a > 0) * b,
    lambda a, b: torch.cat([a, b]).split(3)[0],
]
index = st.integers(1, 4)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), index, index), max_size=8), index)
def test_a_replay_equals_the_function(steps, kept):
    weight = torch.randn(3, 3)

    def function(x):
        values = [x, weight, x * 2, x + weight]
        for operation, first, second in steps:
            values.append(operation(values[-first], values[-second]))
        return [values[-1], values[-kept]]

    first, second = torch.randn(2, 3, 3).unbind()
    _, _, recording = record(lambda: (function(first), None), [first])
    replay = assemble(recording, output_spec=None, compile_options=None)

    before = [second.clone(), weight.clone()]
    results = [replay(second), replay(second)]
    torch.testing.assert_close([second, weight], before, rtol=0, atol=0)
    torch.testing.assert_close(results, [function(second)] * 2, rtol=0, atol=0)
