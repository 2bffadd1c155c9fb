"""torchrun with the libraries already imported, so that its workers need not each import them."""

import sys

import skorch_keras_accel.classifier  # noqa: F401

from torch.distributed import run

if __name__ == "__main__":
    run.main(["--start-method", "fork", "--run-path", *sys.argv[1:]])
