"""The overlay for Indexed Jobs."""

import json
from concurrent.futures import ThreadPoolExecutor

from cluster import Namespace
from node import Node, read_findings


def sort_by_index(pods: list[dict]) -> list[dict]:
    return sorted(pods, key=lambda pod: pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"])


def test_partitions_survive_drift_and_retries_and_the_last_one_merges(namespace: Namespace, node: Node, injected_drift: dict[str, str]) -> None:
    # Every part would take another sample slot from the clock.
    namespace.edit("jobs/nightly.toml", 'every = "1d"', 'every = "1s"')
    namespace.kubectl("apply", "-k", "cron/partitioned")
    job = namespace.create_job()
    failing, evicted, *others = sort_by_index(namespace.wait_for_new_pods(job, 4))
    node.report_exit(failing, 3)
    node.evict(evicted)
    exits = [node.run(pod).returncode for pod in others]
    retries = sort_by_index(namespace.wait_for_new_pods(job, 2))
    exits.append(node.run(retries[0]).returncode)
    assert 1 in exits and node.list_reports() == []

    assert node.run(retries[1]).returncode == 1
    assert namespace.wait_for_job_end(job) == "Failed FailedIndexes"
    [merged] = node.list_reports()
    report = json.loads((merged / "report.json").read_text())
    assert (read_findings(merged), report["parts"], report["depth"]) == (injected_drift, 4, "sample")


def test_partitions_repair_in_parallel(namespace: Namespace, node: Node, injected_drift: dict[str, str]) -> None:
    namespace.edit("jobs/nightly.toml", "[compare]", '[repair]\norphans = "delete"\n\n[compare]')
    namespace.edit("cron/partitioned/kustomization.yaml", "- ../base", "- ../repair")
    namespace.edit("cron/partitioned/indexed.yaml", "value: 4", "value: 3")
    namespace.kubectl("apply", "-k", "cron/partitioned")
    job = namespace.create_job()
    with ThreadPoolExecutor() as pool:
        assert [process.returncode for process in pool.map(node.run, namespace.wait_for_new_pods(job, 3))] == [0, 0, 0]
    assert namespace.wait_for_job_end(job) == "Complete CompletionsReached"
    [merged] = node.list_reports()
    assert (read_findings(merged), json.loads((merged / "report.json").read_text())["status"]) == (injected_drift, "repaired")
