import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize("marks", ["not exhaustive", pytest.param("", marks=pytest.mark.exhaustive)])
def test_kernels_equal_their_references(marks):
    """In a process of its own, because Triton decides at import whether it compiles or interprets."""
    interpret = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", marks, str(Path(__file__).with_name("row_cases.py"))]
    result = subprocess.run(command, env=os.environ | interpret, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


def test_kernels_is_not_an_import_name():
    """transformers imports a package called `kernels`; with an __init__.py here, ours would shadow it."""
    assert not (Path(__file__).parents[2] / "kernels" / "__init__.py").exists()


def test_every_kernel_file_imports_without_triton():
    """Triton has no build for macOS or Windows."""
    names = [path.stem for path in (Path(__file__).parents[2] / "kernels").glob("*.py")]
    code = f"import sys; sys.modules['triton'] = None; from reeltune.kernels import {', '.join(names)}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
