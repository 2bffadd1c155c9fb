"""The contract of `_compat/joblib.py`: how a worker of loky is recognised."""

from skorch_keras_accel._compat.joblib import is_loky_worker

from joblib.externals.loky import ProcessPoolExecutor


def test_only_a_process_of_loky_is_a_worker():
    with ProcessPoolExecutor(1) as executor:
        assert executor.submit(is_loky_worker).result(timeout=60)
    assert not is_loky_worker()
