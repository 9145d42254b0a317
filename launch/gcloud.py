"""One queued resource and its TPU VMs, through the gcloud command."""

import argparse
import getpass
import hashlib
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from checkout import ROOT
from cloud import LaunchError, say

T = TypeVar("T")
LABEL = "jaxrl-launcher"
PATIENCE = 20  # tries, one polling interval apart


class GcloudError(LaunchError):
    """gcloud exited with an error, which may pass."""


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")


def call(command: list[str]) -> str:
    done = run(command)
    if done.returncode:
        raise GcloudError(f"{' '.join(command[:5])} failed:\n{(done.stdout + done.stderr).strip()}")
    return done.stdout


def leave_out_foreign_agent() -> None:
    """gcloud refuses to reach several hosts if an ssh-agent holds keys but not its own. With none it reads the file."""
    key = Path.home() / ".ssh" / "google_compute_engine.pub"
    held = run(["ssh-add", "-L"]).stdout if shutil.which("ssh-add") else ""
    if not (key.exists() and " ".join(key.read_text().split()[:2]) in held):
        os.environ.pop("SSH_AUTH_SOCK", None)


class QueuedResource:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.name: str = options.name
        self.owner = digest(getpass.getuser(), str(ROOT))

    def command(self, *words: str) -> list[str]:
        place = [f"--project={self.options.project}", f"--zone={self.options.zone}"]
        return ["gcloud", "compute", "tpus", *words, *place, "--quiet"]

    def create_command(self) -> list[str]:
        tpu = self.options.tpu
        return self.command(
            *("queued-resources", "create", self.name, f"--node-id={self.name}"),
            f"--accelerator-type={tpu.accelerator_type}",
            f"--runtime-version={self.options.runtime_version or tpu.generation.runtime}",
            *(["--spot"] if self.options.spot else []),
            *self.options.create_flag,
            f"--labels={LABEL}={self.owner}",
        )

    def delete_command(self) -> list[str]:
        return self.command("queued-resources", "delete", self.name, "--force")

    def workers_command(self, *words: str) -> list[str]:
        route = ["--internal-ip"] if self.options.internal_ip else []
        return self.command("tpu-vm", *words, "--worker=all", *route)

    def pause(self) -> None:
        time.sleep(self.options.poll_seconds)

    def patiently(self, action: Callable[[], T]) -> T:
        for _ in range(PATIENCE - 1):
            try:
                return action()
            except GcloudError as error:
                say(f"{error}\nTrying again.")
                self.pause()
        return action()

    def find(self, group: str = "queued-resources") -> dict[str, Any] | None:
        # Unlike `describe`, a listing tells "not there" from "could not ask".
        listing = json.loads(call(self.command(group, "list", "--format=json")))
        return next((item for item in listing if item["name"].rpartition("/")[2] == self.name), None)

    def is_ours(self, found: dict[str, Any]) -> bool:
        return node_of(found).get("labels", {}).get(LABEL) == self.owner

    def owned(self) -> dict[str, Any] | None:
        """The resource, if it exists. One that this launcher did not create is an error."""
        found = self.find()
        if found and not self.is_ours(found):
            raise LaunchError(
                f"{self.name} exists and was not created from this checkout; use another --name"
            )
        return found

    def state(self) -> str:
        """The queued resource's state, with every way of losing the VMs to Google as PREEMPTED."""
        found = self.patiently(self.owned)
        if found is None or found["state"]["state"] == "DELETING":
            raise LaunchError(f"{self.name} was deleted from outside")
        state = found["state"]["state"]
        if state == "FAILED":
            raise LaunchError(f"the request for {self.name} failed: {json.dumps(found['state'])}")
        if state in ("SUSPENDING", "SUSPENDED"):
            if found["state"].get("stateInitiator") == "USER":
                raise LaunchError(f"the VMs of {self.name} were deleted from outside")
            return "PREEMPTED"
        if state == "ACTIVE":
            node = self.patiently(lambda: self.find("tpu-vm"))
            if node and node.get("state") in ("PREEMPTED", "TERMINATED"):
                return "PREEMPTED"
        return state

    def delete(self) -> None:
        # A request cannot be deleted while it is changing state.
        self.patiently(lambda: self.owned() and call(self.delete_command()))


def node_of(resource: dict[str, Any]) -> dict[str, Any]:
    return resource.get("tpu", {}).get("nodeSpec", [{}])[0].get("node", {})
