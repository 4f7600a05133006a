"""Runs a tutorial in an environment of its own, with the versions that its header pins and Tutelage from this clone.

usage: python3 tutorials/run.py NUMBER
"""

import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parent
SCRIPTS = {script.name[0]: script for script in sorted(FOLDER.glob("[0-9]_*.py"))}
HEADER = re.compile(r"# /// script\n(.*?)# ///\n", re.DOTALL)


def pins(script: Path) -> dict:
    return tomllib.loads(re.sub(r"(?m)^# ", "", HEADER.match(script.read_text())[1]))


def main(number: str) -> int:
    script, environment = SCRIPTS[number], FOLDER / ".venv"
    wanted, python = pins(script), environment / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    if (version := wanted["requires-python"].strip("=.*")) != "{}.{}".format(*sys.version_info):
        sys.exit(f"{script.name} is pinned to Python {version}. Run it with python{version}.")
    if not environment.exists():
        venv.create(environment, with_pip=True)
    install = [python, "-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*install, *wanted["dependencies"], "--editable", ROOT], check=True)
    return subprocess.run([python, script]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 and sys.argv[1] in SCRIPTS else __doc__)
