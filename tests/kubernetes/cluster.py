"""One namespace of the control plane, driven through kubectl as a user would."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
TIMEOUT_SECONDS = 180


def wait_until(description: str, poll: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := poll()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.5)
    return result


@dataclass
class Namespace:
    name: str
    checkout: Path

    def edit(self, file: str, old: str, new: str) -> None:
        text = (self.checkout / file).read_text()
        assert old in text
        (self.checkout / file).write_text(text.replace(old, new))

    def kubectl(self, *args: str, body: dict | None = None) -> str:
        """Fails on a warning too, which is how Pod Security objects to a CronJob's template."""
        config = ["--kubeconfig", os.environ["TRUEUP_TEST_KUBECONFIG"], "--cache-dir", str(self.checkout / ".kube")]
        command = ["kubectl", *config, "--namespace", self.name, "--warnings-as-errors", *args]
        process = subprocess.run(command, cwd=self.checkout, input=json.dumps(body), capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stderr
        return process.stdout

    def get(self, *args: str) -> dict:
        return json.loads(self.kubectl("get", *args, "--output", "json"))

    def patch(self, kind: str, name: str, **parts: dict) -> None:
        """Takes `spec` or `status`."""
        subresource = ["--subresource", "status"] if "status" in parts else []
        self.kubectl("patch", kind, name, *subresource, "--patch", json.dumps(parts))

    def post(self, pod: dict, action: str, body: dict) -> None:
        name = pod["metadata"]["name"]
        path = f"/api/v1/namespaces/{self.name}/pods/{name}/{action}"
        self.kubectl("create", "--raw", path, "--filename", "-", body=body | {"metadata": {"name": name}})

    def create_job(self, job: str = "now") -> str:
        self.kubectl("create", "job", "--from=cronjob/trueup", job)
        return job

    def list_pods(self, job: str) -> list[dict]:
        return self.get("pods", "--selector", f"batch.kubernetes.io/job-name={job}")["items"]

    def wait_for_new_pods(self, job: str, count: int) -> list[dict]:
        def list_pending_pods() -> list[dict] | None:
            pods = [pod for pod in self.list_pods(job) if pod["status"]["phase"] == "Pending"]
            return pods if len(pods) == count else None

        return wait_until(f"{count} new pods of {job}", list_pending_pods)

    def wait_for_new_pod(self, job: str) -> dict:
        return self.wait_for_new_pods(job, 1)[0]

    def wait_for_job_end(self, job: str) -> str:
        """Waits for the Job's end, and gives its condition and the reason, such as `Failed PodFailurePolicy`."""

        def list_final_conditions() -> list[dict]:
            conditions = self.get("job", job)["status"].get("conditions", [])
            return [condition for condition in conditions if condition["type"] in ("Complete", "Failed")]

        return "{type} {reason}".format_map(wait_until(f"the end of {job}", list_final_conditions)[0])
