"""Marks that several test files use."""

import pytest
from helpers import classifier, torch_net

both_nets = pytest.mark.parametrize("make", [torch_net, classifier])
