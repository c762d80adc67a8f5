import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.exhaustive
def test_kernels_equal_their_references():
    """In a process of its own, because Triton decides at import whether it compiles or interprets."""
    interpret = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "", str(Path(__file__).with_name("kernel_cases.py"))]
    result = subprocess.run(command, env=os.environ | interpret, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
