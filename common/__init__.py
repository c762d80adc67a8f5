"""The library that the recipes share."""

from reeltune.common import compat

compat.install()
