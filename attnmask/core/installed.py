"""The versions of installed packages, for reports."""

import importlib.metadata


def version_of(package: str) -> str | None:
    """An interrupted install leaves a `*.dist-info` with no metadata in it, perhaps beside a whole one."""
    for found in importlib.metadata.distributions(name=package):
        if found.read_text("METADATA") or found.read_text("PKG-INFO"):
            return found.version
    return None
