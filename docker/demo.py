"""Builds and runs the compose demo in a project of its own, checks how it ended, and removes it.

It needs only the standard library, and Docker or Podman. The run folder and the image stay.
"""

import argparse
import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
CLIENTS = [f"client-{cid}" for cid in range(4)]
MEMBERS = ["server", *CLIENTS]


def answers(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


def find_tools():
    """The engine's command, and its compose command."""
    if answers("docker", "info"):
        for compose in (["docker", "compose"], ["docker-compose"]):
            if answers(*compose, "version"):
                return "docker", compose
    if answers("podman", "info") and shutil.which("podman-compose"):
        return "podman", ["podman-compose"]
    sys.exit("No engine answers. Install Docker with Compose, or Podman with podman-compose.")


class Demo:
    def __init__(self, timeout):
        self.engine, self._compose = find_tools()
        name = os.environ.setdefault("UMBEL_RUN", time.strftime("demo-%Y%m%d-%H%M%S"))
        self.folder = HERE / os.environ.get("UMBEL_RUNS", "runs") / name
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self._project = f"umbel-demo-{os.getpid()}"
        self._timeout = timeout
        self._up = None

    def command(self, *arguments):
        return [*self._compose, "-p", self._project, "-f", HERE / "compose.yaml", *arguments]

    def ask(self, *arguments):
        return subprocess.check_output([self.engine, *arguments], text=True).strip()

    def container(self, service):
        labels = {"project": self._project, "service": service}
        filters = [f"--filter=label=com.docker.compose.{k}={v}" for k, v in labels.items()]
        return self.ask("ps", "-aq", *filters)

    def state(self, service):
        return json.loads(self.ask("inspect", self.container(service)))[0]["State"]

    def rows(self, file):
        if not (self.folder / file).exists():
            return []
        return list(csv.DictReader((self.folder / file).read_text().splitlines()))

    def start(self):
        self._deadline = time.monotonic() + self._timeout
        if self.engine == "docker":
            self._launch()
            return
        # Podman takes a dependency for a container that must be running, and starts an ended one
        # again for each container that names it. These starts race, so it gets one step at a time.
        for service in ("folders", "certs"):
            self._launch("--no-deps", service)
            self.finish([service])
        self._launch("--no-deps", *MEMBERS)

    def _launch(self, *arguments):
        command = self.command("up", "--no-build", *arguments)
        self._up = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def wait_for(self, what, condition):
        while not condition():
            if time.monotonic() > self._deadline:
                sys.exit(f"No {what} within {self._timeout} s.")
            time.sleep(0.1)

    def restart(self, service):
        def ended():
            return self._up.poll() is not None

        self.wait_for("third round", lambda: len(self.rows("metrics.csv")) >= 3 or ended())
        if ended():
            sys.exit("The demo ended before a client could be restarted.")
        self.ask("restart", self.container(service))
        return len(self.rows("metrics.csv"))

    def finish(self, services):
        self.wait_for("end of `up`", lambda: self._up.poll() is not None)
        if self._up.returncode:
            sys.exit(f"`up` exited with {self._up.returncode}.")
        # `up` exits with 0 whatever its containers did, and may not follow a restarted one.
        for service in services:
            self.wait_for(f"exit of {service}", lambda s=service: not self.state(s)["Running"])
            if status := self.state(service)["ExitCode"]:
                sys.exit(f"{service} exited with {status}.")

    def check(self):
        """Returns the number of rounds."""
        if (status := json.loads((self.folder / "run.json").read_text())["status"]) != "finished":
            sys.exit(f"The run is {status}, not finished.")
        rounds = tomllib.loads((self.folder / "experiment.toml").read_text())["rounds"]
        used = [int(row["clients_used"]) for row in self.rows("metrics.csv")]
        if used != [len(CLIENTS)] * rounds:
            sys.exit(f"The run used {sum(used)} of {len(CLIENTS) * rounds} updates.")
        return rounds

    def remove(self):
        if self._up is not None:
            self._up.terminate()
            subprocess.run(self.command("down", "--volumes"), stdout=subprocess.DEVNULL)
            self._up.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--restart", action="store_true", help="restart a client in mid-run")
    parser.add_argument("--timeout", type=int, default=600, help="seconds, without the build")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    demo = Demo(options.timeout)
    if subprocess.run(demo.command("build")).returncode:
        sys.exit("The image did not build.")
    began = time.monotonic()
    try:
        demo.start()
        restarted_at = demo.restart(CLIENTS[1]) if options.restart else None
        demo.finish(MEMBERS)
        seconds = time.monotonic() - began
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        demo.remove()

    rounds = demo.check()
    if restarted_at is not None:
        if restarted_at >= rounds:
            sys.exit("The run ended before the restart. Give the experiment more rounds.")
        print(f"{CLIENTS[1]} was restarted after round {restarted_at}.")
    print(f"{rounds} rounds with every update used, in {seconds:.0f} s on {demo.engine}.")
    print(f"The run is in {demo.folder}.")


if __name__ == "__main__":
    main()
