"""Does a node's work without a container engine: runs a Pod as a local process, and reports its status.

The process gets the Pod's arguments, environment, user, working directory and volumes, at the Pod's own
paths. Besides them it sees only the binary and this machine's libraries, and can write nowhere.
"""

import base64
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cluster import TIMEOUT_SECONDS, Namespace

LIBRARIES = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ssl"]


@dataclass
class Node:
    namespace: Namespace
    disk: Path

    def get_claim_directory(self, name: str) -> Path:
        self.namespace.get("persistentvolumeclaim", name)
        directory = self.disk / name
        directory.mkdir(exist_ok=True)
        return directory

    def list_reports(self) -> list[Path]:
        return sorted(path.parent for path in self.get_claim_directory("trueup-reports").glob("*/*/report.json"))

    def run(self, pod: dict) -> subprocess.CompletedProcess[str]:
        self.bind_pod(pod)
        process = subprocess.run(self.build_command(pod), capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)
        print(process.stdout, process.stderr)
        self.report_exit(pod, process.returncode)
        return process

    def bind_pod(self, pod: dict) -> None:
        self.namespace.post(pod, "binding", {"apiVersion": "v1", "kind": "Binding", "target": {"name": "node"}})
        self.namespace.patch("pod", pod["metadata"]["name"], status={"phase": "Running"})

    def evict(self, pod: dict) -> None:
        self.bind_pod(pod)
        self.namespace.post(pod, "eviction", {"apiVersion": "policy/v1", "kind": "Eviction"})
        self.report_exit(pod, 137)

    def report_exit(self, pod: dict, code: int) -> None:
        [container] = pod["spec"]["containers"]
        state = {"name": container["name"], "image": container["image"], "state": {"terminated": {"exitCode": code}}}
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [state]}
        self.namespace.patch("pod", pod["metadata"]["name"], status=status)

    def build_command(self, pod: dict) -> list[str]:
        [container] = pod["spec"]["containers"]
        dockerfile = (self.namespace.checkout / "Dockerfile").read_text()
        entrypoint = json.loads(re.findall(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[0])
        user = pod["spec"]["securityContext"]
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        environment = {entry["name"]: get_variable_value(entry, pod) for entry in container["env"]}

        command = ["bwrap", "--unshare-user", "--unshare-pid", "--as-pid-1", "--die-with-parent", "--clearenv"]
        command += ["--uid", str(user["runAsUser"]), "--gid", str(user["runAsGroup"]), "--dev", "/dev"]
        command += ["--ro-bind", os.environ["TRUEUP"], entrypoint[0], "--chdir", container["workingDir"]]
        for directory in LIBRARIES:
            command += ["--ro-bind-try", directory, directory]
        for mount in container["volumeMounts"]:
            bind = "--ro-bind" if mount.get("readOnly") else "--bind"
            command += [bind, str(self.create_volume_directory(volumes[mount["name"]])), mount["mountPath"]]
        for name, text in environment.items():
            command += ["--setenv", name, text]
        args = [re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], arg) for arg in container["args"]]
        return [*command, "--remount-ro", "/", "--", *entrypoint, *args]

    def create_volume_directory(self, volume: dict) -> Path:
        match volume:
            case {"persistentVolumeClaim": {"claimName": name}}:
                return self.get_claim_directory(name)
            case {"configMap": {"name": name}}:
                files = {key: text.encode() for key, text in self.namespace.get("configmap", name)["data"].items()}
            case {"secret": {"secretName": name}}:
                files = {key: base64.b64decode(text) for key, text in self.namespace.get("secret", name)["data"].items()}
            case {"emptyDir": _}:
                files = {}
            case _:
                raise NotImplementedError(volume)
        directory = Path(tempfile.mkdtemp(dir=self.disk))
        for name, content in files.items():
            (directory / name).write_bytes(content)
        return directory


def read_findings(report: Path) -> dict[str, str]:
    rows = [json.loads(line) for line in (report / "drift.ndjson").read_text().splitlines()]
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row["kind"] for row in rows}


def get_variable_value(variable: dict, pod: dict) -> str:
    """An environment variable's text, which may come from one of the Pod's labels or annotations."""
    if "value" in variable:
        return variable["value"]
    [(group, key)] = re.findall(r"metadata\.(\w+)\['(.+)'\]", variable["valueFrom"]["fieldRef"]["fieldPath"])
    return pod["metadata"][group][key]
