#!/usr/bin/env python3
"""Run jaxrl as a SkyPilot managed job, which finds a slice and starts again after a preemption."""

import argparse
import json
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import checkout
import cloud
import tokens
from slices import vm_slice


def task(options: argparse.Namespace, workdir: Path) -> str:
    """The task as JSON, which is also YAML."""
    fields = {
        "name": options.name,
        "workdir": str(workdir),
        "resources": {
            "infra": f"gcp/{options.zone.rpartition('-')[0]}/{options.zone}" if options.zone else "gcp",
            "accelerators": f"tpu-{options.tpu.accelerator_type}",
            "accelerator_args": {
                "runtime_version": options.runtime_version or options.tpu.generation.runtime
            },
            "use_spot": options.spot,
            "job_recovery": {"max_restarts_on_errors": 0, "recover_on_exit_codes": [143]},
        },
        "envs": options.env,
        "secrets": dict.fromkeys(tokens.present()),
        "setup": shlex.join(["bash", "launch/install.sh", checkout.extras(options.extra)]),
        "run": shlex.join(["exec", ".venv/bin/jaxrl", *options.job]),
    }
    return json.dumps(fields, indent=2, ensure_ascii=False)


def launch_command(options: argparse.Namespace, task_file: Path) -> list[str]:
    # Given only a name, --secret takes the value from the environment.
    secrets = [f"--secret={name}" for name in tokens.present()]
    return [
        "sky",
        "jobs",
        "launch",
        str(task_file),
        "--detach-run",
        *secrets,
        *(["--yes"] if options.yes else []),
    ]


def stage(files: list[Path], workdir: Path) -> None:
    """SkyPilot would upload an unignored .env, so it is given a copy without one."""
    for path in files:
        (workdir / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(checkout.ROOT / path, workdir / path, follow_symlinks=False)
    (workdir / ".skyignore").touch()  # or it would filter the copy again by .gitignore


def main() -> int:
    parser = cloud.new_parser(__doc__, vm_slice)
    parser.add_argument("--zone", help="by default any that has the slice")
    parser.add_argument("--runtime-version", help="by default the one for the chip")
    parser.add_argument("--yes", action="store_true", help="skip SkyPilot's confirmation")
    checkout.add_extras_option(parser)
    options = cloud.parse(parser)
    files = checkout.files(options.job)
    if options.dry_run:
        command = shlex.join(launch_command(options, Path("FOLDER/task.yaml")))
        cloud.say(f"Would copy {len(files)} files to FOLDER/source, write this task and run: {command}")
        print(task(options, Path("FOLDER/source")))
        return 0
    # Not removed afterwards: a controller on this machine may read the copy again to recover the job.
    cache = Path.home() / ".cache" / "jaxrl" / "skypilot"
    cache.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{options.name}-", dir=cache))
    stage(files, folder / "source")
    (folder / "task.yaml").write_text(task(options, folder / "source"), encoding="utf-8")
    status = subprocess.run(launch_command(options, folder / "task.yaml")).returncode
    if status == 0:
        cloud.say(f"Logs: sky jobs logs --name {options.name}\nStop: sky jobs cancel --name {options.name}")
        cloud.say("The slice is BILLED until the job ends, and SkyPilot's controller VM until it stops.")
    return status


if __name__ == "__main__":
    cloud.exit_with(main)
