"""Writing files so that a reader never sees half of one, and sharing large ones between folders."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jinja2

_LINK_BYTES = 2**26  # smaller files are copied, so that editing one leaves the other alone


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path`. The file or folder written there replaces `path` if the body succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield draft
        if draft.is_dir() and path.is_dir():  # a rename cannot replace a folder that has files
            old = draft.with_name(f"{draft.name}-old")
            os.replace(path, old)
            os.replace(draft, path)
            shutil.rmtree(old)
        else:
            os.replace(draft, path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


def write_html(path: Path, template: Path, /, **values: object) -> None:
    """Render a Jinja template to `path`. Values are escaped, so that users' text stays text."""
    page = jinja2.Template(template.read_text("utf-8"), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    with atomic(path) as draft:
        draft.write_text(page.render(values), "utf-8", "backslashreplace")  # a file's name may not be Unicode


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Give a large file a second name by a hard link. A small one is copied, as is any on a disk that cannot link."""
    source = os.path.realpath(source)
    if os.path.getsize(source) >= _LINK_BYTES:
        with suppress(OSError):
            return os.link(source, target)
    shutil.copyfile(source, target)
