"""The job on a slice's TPU VMs: this side of host.sh."""

import io
import os
import re
import shlex
import tarfile
from pathlib import Path

import checkout
import tokens
from gcloud import GcloudError, QueuedResource, call, digest, run

ARCHIVE = "jaxrl-job.tgz"
SCRIPTS = "jaxrl-job/source/launch"
STATE = re.compile(r"<jaxrl-host ([a-z0-9 ]+)>\n")


def pack(archive: Path, files: list[Path], job: list[str], env: dict[str, str]) -> None:
    """Arguments and tokens travel as files, so no shell reads them and no command line shows them."""
    variables = [f"{name}={value}" for name, value in (env | tokens.present()).items()]
    lists = {"arguments": job, "tokens": variables}
    contents = {name: b"".join(os.fsencode(word) + b"\0" for word in words) for name, words in lists.items()}
    contents["digest"] = digest(job, env).encode()
    archive.touch(mode=0o600)
    with tarfile.open(archive, "w:gz") as tar:
        for path in files:
            tar.add(checkout.ROOT / path, f"source/{path}", recursive=False)
        for name, data in contents.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o600
            tar.addfile(entry, io.BytesIO(data))


class Workers:
    def __init__(self, resource: QueuedResource, archive: Path) -> None:
        self.resource, self.archive = resource, archive

    def ssh_command(self, script: str) -> list[str]:
        return self.resource.workers_command("ssh", self.resource.name, f"--command={script}")

    def install_commands(self) -> list[list[str]]:
        extras = shlex.quote(checkout.extras(self.resource.options.extra))
        unpack = f"rm -rf jaxrl-job && mkdir -m 700 jaxrl-job && tar -xzf {ARCHIVE} -C jaxrl-job"
        return [
            self.resource.workers_command("scp", str(self.archive), f"{self.resource.name}:{ARCHIVE}"),
            self.ssh_command(f"{unpack} && bash {SCRIPTS}/install.sh {extras}"),
        ]

    def start_command(self) -> list[str]:
        return self.ssh_command(f"bash {SCRIPTS}/host.sh start")

    def poll_command(self) -> list[str]:
        # Not --output-directory, which some releases of gcloud ignore in favour of a folder named None.
        return self.ssh_command(if_installed("poll", otherwise='echo "<jaxrl-host absent>"'))

    def stop(self) -> None:
        """Let the job save and exit, and kill it if that takes too long."""
        call(self.ssh_command(if_installed(f"stop {self.resource.options.grace}", otherwise="true")))

    def poll(self) -> set[str]:
        """Print new log lines and return the hosts' states: `running DIGEST`, `exited N` or `absent`."""
        done = run(self.poll_command())
        states = set(STATE.findall(done.stdout))
        print(tokens.redact(STATE.sub("", done.stdout)), end="", flush=True)
        if done.returncode or not states:
            raise GcloudError(f"a host did not report its state:\n{done.stderr.strip()}")
        return states


def if_installed(action: str, otherwise: str) -> str:
    return f"if [ -f {SCRIPTS}/host.sh ]; then bash {SCRIPTS}/host.sh {action}; else {otherwise}; fi"
