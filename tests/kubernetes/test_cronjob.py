"""The audit CronJob and its repair overlay."""

import datetime as dt
import json

import pytest
from cluster import Namespace, wait_until
from node import Node, read_findings


def make_schedule_due(namespace: Namespace, minutes_ago: int) -> None:
    """Moves the daily schedule to a minute just past, in a zone that is never the machine's by chance."""
    due = dt.datetime.now(dt.timezone(dt.timedelta(hours=5, minutes=45))) - dt.timedelta(minutes=minutes_ago)
    namespace.patch("cronjob", "trueup", spec={"schedule": f"{due.minute} {due.hour} * * *", "timeZone": "Asia/Kathmandu"})
    # The controller starts only a run that fell due since the last one.
    namespace.patch("cronjob", "trueup", status={"lastScheduleTime": "2020-01-01T00:00:00Z"})


def test_the_namespace_rejects_a_pod_that_is_not_restricted(namespace: Namespace) -> None:
    namespace.kubectl("apply", "-k", "cron")
    namespace.kubectl("apply", "-f", "cron/reader.yaml")
    with pytest.raises(AssertionError, match='violates PodSecurity "restricted'):
        namespace.kubectl("run", "plain", "--image", "trueup")


def test_the_schedule_starts_one_audit_at_a_time(namespace: Namespace, node: Node, injected_drift: dict[str, str]) -> None:
    namespace.kubectl("apply", "-k", "cron")
    make_schedule_due(namespace, minutes_ago=2)
    job = wait_until("a Job", lambda: namespace.get("cronjob", "trueup")["status"].get("active"))[0]["name"]
    pod = namespace.wait_for_new_pod(job)

    make_schedule_due(namespace, minutes_ago=1)
    wait_until("a refusal", lambda: namespace.get("events", "--field-selector", "reason=JobAlreadyActive")["items"])
    assert len(namespace.get("jobs")["items"]) == 1

    assert node.run(pod).returncode == 1
    assert namespace.wait_for_job_end(job) == "Failed PodFailurePolicy"
    [report] = node.list_reports()
    assert read_findings(report) == injected_drift


def test_the_overlay_repairs_on_demand(namespace: Namespace, node: Node, injected_drift: dict[str, str]) -> None:
    namespace.edit("jobs/nightly.toml", "[compare]", '[repair]\norphans = "delete"\n\n[compare]')
    for overlay, name in [("cron/repair", "repair"), ("cron", "audit")]:
        namespace.kubectl("apply", "-k", overlay)
        assert node.run(namespace.wait_for_new_pod(namespace.create_job(name))).returncode == 0
        assert namespace.wait_for_job_end(name) == "Complete CompletionsReached"
    by_status = {json.loads((report / "report.json").read_text())["status"]: read_findings(report) for report in node.list_reports()}
    assert by_status == {"repaired": injected_drift, "in_sync": {}}


@pytest.mark.parametrize("code", [1, 2, 101, 137])
def test_a_deterministic_failure_is_not_retried(namespace: Namespace, node: Node, code: int) -> None:
    namespace.kubectl("apply", "-k", "cron")
    job = namespace.create_job()
    node.report_exit(namespace.wait_for_new_pod(job), code)
    assert namespace.wait_for_job_end(job) == "Failed PodFailurePolicy"
    assert len(namespace.list_pods(job)) == 1


def test_an_incomplete_run_gets_three_attempts(namespace: Namespace, node: Node) -> None:
    namespace.kubectl("apply", "-k", "cron")
    job = namespace.create_job()
    for _ in range(3):
        node.report_exit(namespace.wait_for_new_pod(job), 3)
    assert namespace.wait_for_job_end(job) == "Failed BackoffLimitExceeded"


def test_an_eviction_is_retried_and_is_not_counted_as_an_attempt(namespace: Namespace, node: Node) -> None:
    namespace.kubectl("apply", "-k", "cron")
    job = namespace.create_job()
    node.evict(namespace.wait_for_new_pod(job))
    node.report_exit(namespace.wait_for_new_pod(job), 0)
    assert namespace.wait_for_job_end(job) == "Complete CompletionsReached"
    assert "failed" not in namespace.get("job", job)["status"]


def test_the_deadline_ends_a_run(namespace: Namespace) -> None:
    namespace.kubectl("apply", "-k", "cron")
    job = namespace.create_job()
    assert namespace.get("job", job)["spec"]["activeDeadlineSeconds"] == 4 * 3600
    namespace.patch("job", job, spec={"activeDeadlineSeconds": 1})
    assert namespace.wait_for_job_end(job) == "Failed DeadlineExceeded"
