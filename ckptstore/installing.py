"""Install commands that work however ckptstore was installed: from a clone, a wheel or git."""

import json
import shlex
import sys
from importlib.metadata import distribution


def extra_command(extra: str) -> str:
    """Adds an extra's packages. It names them, since there may be no source to install from."""
    entries = (entry.partition(";") for entry in distribution("ckptstore").requires or ())
    packages = [package.strip() for package, _, marker in entries if f"'{extra}'" in marker]
    return _command(sys.executable, packages or [extra])


def own_command(python: str) -> str:
    """Installs ckptstore for another Python, from where this one came."""
    own = distribution("ckptstore")
    origin = json.loads(own.read_text("direct_url.json") or "{}")
    source = origin.get("url", f"ckptstore=={own.version}")
    if vcs := origin.get("vcs_info"):
        source = f"{vcs['vcs']}+{source}@{vcs['commit_id']}"
    return _command(python, [source])


def _command(python: str, packages: list[str]) -> str:
    if distribution("ckptstore").read_text("INSTALLER") == "uv":  # its environments have no pip
        return shlex.join(["uv", "pip", "install", "--python", python, *packages])
    return shlex.join([python, "-m", "pip", "install", *packages])
