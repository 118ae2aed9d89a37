"""Record a release's interface and results: python tests/stored/write_release.py tests/stored/release-VERSION

It records whichever lexp it imports. Never change a folder that has been released.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from lexp.runtime.workers import Workers
from support.interface import describe
from support.project import Project
from support.stored import CHECKPOINTED, MACHINE, RACE, STOP, checkpointed, write_inputs

# Logs name the machine's folders.
LEFT_OUT = shutil.ignore_patterns("*.log", ".locks", ".reserve", "*.html", "reports")


def write_json(file, content):
    file.write_text(json.dumps(content, indent=1) + "\n")


def main(target):
    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch, Workers() as workers:
        os.chdir(scratch)
        write_json(target / "interface.json", describe())
        workers.machine = MACHINE.model_copy(update={"versions": workers.machine.versions})
        project, losses = Project(Path(scratch), workers), {}
        write_inputs(project)
        for name in CHECKPOINTED:
            project.succeed(checkpointed(name))
            losses[name] = project.cell(output_dir=name).series("loss")
            shutil.rmtree(name)
            project.lexp(f"{checkpointed(name)} {STOP}")
        project.succeed(RACE)
        project.succeed(f"{RACE} search=grid output_dir=grid")
        losses["race"] = project.cell("lr=1e-5", output_dir="grid").series("loss")
        for name in losses:
            shutil.copytree(name, target / name, ignore=LEFT_OUT)
        for file in target.glob("*/*/result.json"):
            file.write_text(file.read_text().replace(scratch, "/project"))
        write_json(target / "unbroken_losses.json", losses)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
