"""An editable install from a checkout in which Git wrote the symbolic links as text files, as it does on Windows."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_library_imports_without_symbolic_links(tmp_path):
    (package := tmp_path / "src" / "reeltune").mkdir(parents=True)
    shutil.copy(ROOT / "src" / "reeltune" / "__init__.py", package)
    for name in ("common", "kernels"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
        (package / name).write_text(f"../../{name}")
    code = "import reeltune.common.errors as e, reeltune.kernels as k; print(e.__file__, *k.__path__, sep='\\n')"
    found = subprocess.check_output([sys.executable, "-S", "-E", "-c", code], cwd=package.parent, text=True)
    assert found.splitlines() == [str(tmp_path / "common" / "errors.py"), str(tmp_path / "kernels")]
