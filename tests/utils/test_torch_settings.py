"""Workers get the caller's settings of torch."""

import pytest
from helpers import run_python


@pytest.mark.parametrize(
    ("setting", "read", "expected"),
    [
        ("backends.cuda.matmul.fp32_precision = 'tf32'", "cuda.matmul.fp32_precision", "tf32"),
        ("backends.cudnn.conv.fp32_precision = 'ieee'", "cudnn.conv.fp32_precision", "ieee"),
        ("set_float32_matmul_precision('high')", "cuda.matmul.allow_tf32", "True"),
    ],
)
def test_both_kinds_of_tf32_settings_reach_another_process(setting, read, expected):
    code = f"""
        import os, torch
        from skorch_keras_accel._utils.torch_settings import adopt_torch_settings, torch_settings
        reader, writer = os.pipe()
        if not os.fork():
            torch.{setting}
            os.write(writer, repr(torch_settings()).encode())
            os._exit(0)
        os.close(writer)
        adopt_torch_settings(eval(os.read(reader, 9999)))
        print(torch.backends.{read})
    """
    assert run_python(code).strip() == expected
