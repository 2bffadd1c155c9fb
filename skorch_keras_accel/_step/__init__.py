"""What the parts of one fit share: precision, accumulation, hooks and the model's adapter."""

from .accelerator import check_accelerator, fsdp_plugin
from .accumulation import GradientSync, Window, is_summed, n_rows, torch_divisor, windows
from .adapter import ModelAdapter, needs_closure
from .epoch_bar import EpochBar
from .finite import MOST_BYTES, Finder, Savepoint, StepGuard, are_moderate
from .hooks import Hooks, arrange_callbacks, is_default_log
from .monitors import monitoring
from .precision import Precision, make_scaler
from .progress import NetState, Progress
from .settings import Settings
from .setup import FitSetup
from .traits import BATCH_HOOKS, EPOCH_HOOKS, OwnCallback, Traits, needs_validation, traits_of
