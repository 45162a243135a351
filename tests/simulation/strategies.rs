//! Audits one state with every strategy: plain, with a ledger, and partitioned.

use std::time::Duration;

use tokio::time::sleep;
use trueup::model::finding::Finding;
use trueup::model::partition::Partition;
use trueup::report::{Command, Report};

use crate::application;
use crate::process::{RunPlan, execute_run};
use crate::state::SharedSimulation;

/// What must not depend on the strategy: the findings, and the totals that account for every id.
#[derive(Debug, Default, PartialEq)]
struct AuditResult {
    findings: Vec<Finding>,
    totals: [u64; 4],
}

pub async fn compare_audit_strategies(shared: SharedSimulation) {
    application::populate(&shared);
    let count = shared.lock().rng.u32(1..=3);
    let strategies = [vec![None], Vec::from_iter((0..count).map(|index| Some(Partition { index, count })))];
    for _ in 0..3 {
        // The ledgers are written beside a live indexer and a repair, and then checked while nothing changes.
        shared.lock().is_quiescent = false;
        tokio::spawn(application::run_workload(shared.clone()));
        let (repairs, pause) = {
            let simulation = &mut *shared.lock();
            (simulation.rng.bool(), simulation.draw_duration(2_000))
        };
        let launches = strategies.concat().into_iter().map(|partition| RunPlan {
            partition,
            uses_ledger: true,
            ..RunPlan::at_full_depth(if repairs && partition.is_none() {
                Command::Repair
            } else {
                Command::Audit
            })
        });
        futures::future::join_all(launches.map(|plan| execute_run(&shared, plan))).await;
        sleep(pause).await;
        shared.lock().is_quiescent = true;
        sleep(Duration::from_secs(30)).await;

        let plain = run_audits(&shared, &strategies[0], false).await;
        for (partitions, uses_ledger) in
            [(&strategies[0], true), (&strategies[0], true), (&strategies[1], false), (&strategies[1], true)]
        {
            let answer = run_audits(&shared, partitions, uses_ledger).await;
            let violation =
                || format!("{partitions:?} with ledger {uses_ledger} gave {answer:?}, not {plain:?}");
            shared.lock().checker.require(answer == plain, violation);
        }
    }
}

async fn run_audits(
    shared: &SharedSimulation,
    partitions: &[Option<Partition>],
    uses_ledger: bool,
) -> AuditResult {
    let mut answer = AuditResult::default();
    for &partition in partitions {
        let (report, findings) =
            execute_run(shared, RunPlan { partition, uses_ledger, ..RunPlan::at_full_depth(Command::Audit) })
                .await
                .unwrap();
        let Report { source_count, index_count, hashed, trusted, unchanged, ledger_unused, .. } = report;
        let totals = [source_count.unwrap(), index_count.unwrap(), hashed + trusted, unchanged];
        answer.totals = std::array::from_fn(|at| answer.totals[at] + totals[at]);
        answer.findings.extend(findings);
        // The ledger's sample covers every id here, so the run would detect a wrong record and keep it out of the findings.
        let is_contradicted = ledger_unused.is_some_and(|reason| reason.contains("contradicted"));
        shared.lock().checker.require(!is_contradicted, || "the ledger had a wrong record".to_owned());
    }
    answer.findings.sort_by(|a, b| a.id.cmp(&b.id));
    answer
}
