#!/usr/bin/env python3
"""Run jaxrl on TPU VMs from a queued resource, and start again after a preemption."""

import argparse
import contextlib
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import checkout
import cloud
import tokens
from arguments import non_negative
from cloud import LaunchError, say
from gcloud import PATIENCE, GcloudError, QueuedResource, call, digest, leave_out_foreign_agent, node_of
from slices import vm_slice
from workers import ARCHIVE, Workers, pack


class Launch:
    def __init__(self, options: argparse.Namespace, archive: Path) -> None:
        self.options = options
        self.resource = QueuedResource(options)
        self.workers = Workers(self.resource, archive)
        self.running = f"running {digest(options.job, options.env)}"
        self.claimed = False  # the slice is known to be this job's, and so ours to delete
        self.started = False  # the job may be running on it

    def run(self) -> None:
        existing = self.resource.owned()
        if existing is None:
            self.create()
        elif (kind := node_of(existing).get("acceleratorType")) != self.options.tpu.accelerator_type:
            raise LaunchError(f"{self.options.name} exists and is a {kind}; use another --name")
        elif self.resource.state() == "PREEMPTED":
            self.recreate()
        for restart in range(self.options.max_restarts + 1):
            if restart:
                say(f"The job was interrupted. Restart {restart} of {self.options.max_restarts}.")
                if self.resource.state() == "PREEMPTED":
                    self.recreate()
            finished = self.attempt()
            self.started = False
            if finished:
                return
        raise LaunchError(f"the job was interrupted again after {self.options.max_restarts} restarts")

    def create(self) -> None:
        say(f"Requesting {self.options.name}. It is billed from when it is ACTIVE until it is deleted.")
        self.claimed = False
        call(self.resource.create_command())
        self.claimed = True

    def recreate(self) -> None:
        self.resource.delete()
        self.create()

    def attempt(self) -> bool:
        """True if the job finished and False if it was interrupted. A failure raises."""
        if not self.wait_for_slice():
            return False
        try:
            if not self.attach():
                self.deploy()
            states = self.follow()
            if states is None:
                return False
            if states == {"exited 0"}:
                return True
            self.stop()
        except GcloudError:
            if self.preempted():
                return False
            raise
        # Hosts that lose a peer exit with 1, so a failure counts only if no host was told to go.
        if self.preempted() or states & {"exited 143", "absent"}:
            return False
        raise LaunchError(
            f"the job failed ({', '.join(sorted(states - {self.running}))}); it is not restarted"
        )

    def wait_for_slice(self) -> bool:
        previous = None
        while (state := self.resource.state()) not in ("ACTIVE", "PREEMPTED"):
            if state != previous:
                say(f"{self.options.name} is {state}.")
            previous = state
            self.resource.pause()
        return state == "ACTIVE"

    def attach(self) -> bool:
        """Whether an earlier launch left this job running."""
        if self.claimed:
            return False
        running = {state for state in self.workers.poll() if state.startswith("running")}
        if running - {self.running}:
            raise LaunchError(
                f"{self.options.name} is running a job with other arguments; use another --name"
            )
        self.claimed, self.started = True, bool(running)
        if running:
            say("Following the job that is already running.")
        return self.started

    def deploy(self) -> None:
        say("Copying and installing the checkout.")
        for command in self.workers.install_commands():
            call(command)
        self.started = True
        call(self.workers.start_command())
        say("Started. Ctrl-C saves and stops the job.")

    def follow(self) -> set[str] | None:
        """The hosts' states once all have succeeded or one has ended otherwise; None if the slice is lost first."""
        misses = 0
        while self.resource.state() != "PREEMPTED":
            try:
                states, misses = self.workers.poll(), 0
                if states == {"exited 0"} or states - {self.running, "exited 0"}:
                    return states
            except GcloudError:
                misses += 1
                if misses == PATIENCE:
                    raise
                say("A host did not answer. Trying again.")
            self.resource.pause()
        return None

    def preempted(self) -> bool:
        """The API learns of a preemption later than the hosts do, so ask a few times."""
        for _ in range(3):
            if self.resource.state() == "PREEMPTED":
                return True
            self.resource.pause()
        return False

    def stop(self) -> None:
        self.workers.stop()
        self.started = False
        with contextlib.suppress(GcloudError):
            self.workers.poll()  # for the last lines of the logs

    def release(self) -> None:
        if self.claimed and not self.started and not self.options.keep:
            say(f"Deleting {self.options.name}.")
            self.resource.delete()

    def report(self) -> None:
        name, delete = self.options.name, shlex.join(self.resource.delete_command())
        try:
            found = self.resource.find()
        except (GcloudError, OSError):
            if self.claimed:
                say(f"Could not check: {name} MAY STILL BE BILLED. To delete it:\n  {delete}")
            return
        if found is None:
            say(f"{name} does not exist, so no TPU is billed for it.")
        elif self.resource.is_ours(found):
            job = " The job may still be running; the same command follows it again." if self.started else ""
            state = found["state"]["state"]
            say(f"{name} is left {state} and is BILLED while ACTIVE.{job} To delete it:\n  {delete}")


def describe(launch: Launch, files: list[Path]) -> None:
    resource, workers = launch.resource, launch.workers
    print(f"# Request the slice and wait until it is ACTIVE.\n{shlex.join(resource.create_command())}")
    print(f"# {ARCHIVE}: {len(files)} files, the arguments and {', '.join(tokens.present()) or 'no tokens'}.")
    print(*map(shlex.join, workers.install_commands()), sep="\n")
    variables = (f"{name}={value}" for name, value in launch.options.env.items())
    print("# On every host:", shlex.join([*variables, "jaxrl", *launch.options.job]).replace("\n", "\n# "))
    print(shlex.join(workers.start_command()))
    print(f"# Follow the job, restarting at most {launch.options.max_restarts} times after a preemption.")
    print(shlex.join(workers.poll_command()))
    if launch.options.keep:
        print("# The slice is then left running, and billed.")
    else:
        print(f"# Delete the slice when the job ends.\n{shlex.join(resource.delete_command())}")


def read_options() -> argparse.Namespace:
    parser = cloud.new_parser(__doc__, vm_slice)
    add = parser.add_argument
    add("--project", required=True)
    add("--zone", required=True)
    add("--keep", action="store_true", help="leave the slice running, and billed, when the job ends")
    add("--max-restarts", type=non_negative, default=10, help="after interruptions (default: 10)")
    add("--grace", type=non_negative, default=600, help="seconds allowed for a last save (default: 600)")
    add("--poll-seconds", type=non_negative, default=30, help="default: 30")
    add("--runtime-version", help="by default the one for the chip")
    add("--internal-ip", action="store_true", help="reach the hosts by their internal addresses")
    add("--create-flag", action="append", default=[], help="for gcloud, as in --create-flag=--reserved")
    checkout.add_extras_option(parser)
    return cloud.parse(parser)


def main() -> int:
    options = read_options()
    files = checkout.files(options.job)
    if options.dry_run:
        describe(Launch(options, Path(ARCHIVE)), files)
        return 0
    leave_out_foreign_agent()
    # Losing the launcher leaves the job alone, but the local copy of the tokens must still go.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    with tempfile.TemporaryDirectory() as folder:
        launch = Launch(options, Path(folder, ARCHIVE))
        # Packed once, so that a restart runs the same code whatever happens to the checkout.
        pack(launch.workers.archive, files, options.job, options.env)
        try:
            status = supervise(launch)
            launch.release()
            return status
        finally:
            launch.report()


def supervise(launch: Launch) -> int:
    try:
        launch.run()
    except LaunchError as error:
        say(f"Error: {error}")
        return 1
    except KeyboardInterrupt:
        if launch.started:
            say("Asking the job to save and stop. Ctrl-C again leaves everything as it is.")
            launch.stop()
        return 130
    say("The job finished.")
    return 0


if __name__ == "__main__":
    cloud.exit_with(main)
