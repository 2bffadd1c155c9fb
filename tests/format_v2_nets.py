"""How the files in format_v2/ were made. Never run `write()` again.

Each holds a net that was opened from a format-1 pickle. So the expected values are those of
format_v1/ and format_v1_more/, which an earlier release computed.
"""

import pickle
import zipfile
from pathlib import Path

import format_v1_more_nets as more
import format_v1_nets as v1
import skops.io

DIRECTORY = Path(__file__).with_name("format_v2")
#: These are stored with skops too.
IN_SKOPS = ("classifier", "regressor", "transformer", "torch")


def write():
    for path in (*v1.DIRECTORY.glob("*.pickle"), *more.DIRECTORY.glob("*.pickle")):
        net = pickle.loads(path.read_bytes())
        (DIRECTORY / path.name).write_bytes(pickle.dumps(net, protocol=5))
        if path.stem in IN_SKOPS:
            skops.io.dump(net, DIRECTORY / f"{path.stem}.skops", compression=zipfile.ZIP_DEFLATED)
