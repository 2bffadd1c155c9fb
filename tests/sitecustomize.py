"""Makes an interpreter quicker to start and to end. Python runs this file in each child of a test.

torch, Keras and scikit-learn create half a million objects as they are imported. By default the
garbage collector walks them all about ten times during the imports, and again on the way out.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
