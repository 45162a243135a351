use serde_json::{Value, json};

use super::*;
use crate::model::finding::Finding;

/// 2024-03-01, 10:00 UTC.
const NOW: i64 = 1_709_287_200_000;
const MINUTE: i64 = 60_000;

/// Returns the causes of 100 stale findings that have only the fields of `get_overrides` in common.
fn find_test_causes(get_overrides: impl Fn(i64) -> Value) -> Vec<Cause> {
    let mut report = Report {
        started_at: Some(Timestamp(NOW)),
        indices: vec!["products-1".to_owned()],
        shards: 4,
        stamp_fields: vec!["updated_at".to_owned()],
        ..Report::default()
    };
    let mut aggregate = FindingAggregate::default();
    for n in 0..100 {
        let mut finding = json!({
            "id": n.to_string(), "kind": "stale", "outcome": "found", "index": "products-1", "shard": n % 4,
            "routing": format!("s{}", n % 7), "fields": [format!("f{}", n % 5), "updated_at"],
            "changed_at": Timestamp(NOW - n * 1_000 * MINUTE),
        });
        finding.as_object_mut().unwrap().extend(get_overrides(n).as_object().cloned().unwrap_or_default());
        let finding: Finding = serde_json::from_value(finding).unwrap();
        *report.drift.entry(finding.kind).or_default() += 1;
        aggregate.add(&finding);
    }
    find_causes(&report, &aggregate)
}

fn list_titles(get_overrides: impl Fn(i64) -> Value) -> Vec<String> {
    find_test_causes(get_overrides).into_iter().map(|cause| cause.title).collect()
}

#[test]
fn a_rejection_that_the_connector_logged_is_a_cause() {
    let mut finding: Finding =
        serde_json::from_value(json!({"id": "", "kind": "stale", "outcome": "found", "fields": []})).unwrap();
    finding.set_rejection_log_detail("of this document in `rejects`");
    assert_eq!(find_test_causes(|_| json!({"detail": "any other detail"}))[0].pattern, Pattern::Kind);
    let detail = finding.detail;
    assert_eq!(
        list_titles(|_| json!({"detail": detail})),
        ["The index rejected the connector's write of 100 documents"]
    );
}

#[test]
fn scattered_drift_matches_no_pattern() {
    assert_eq!(
        Vec::from_iter(find_test_causes(|_| json!({})).iter().map(|cause| cause.pattern)),
        [Pattern::Kind]
    );
}

#[test]
fn an_ended_window_is_an_outage_and_hides_the_field_pattern() {
    let causes = find_test_causes(|n| match n {
        20.. => json!({"changed_at": Timestamp(NOW - 400 * MINUTE + n * MINUTE), "fields": ["price"]}),
        _ => json!({"fields": ["price"]}),
    });
    let texts = Vec::from_iter(causes.iter().map(|cause| [&*cause.title, &*cause.evidence]));
    assert_eq!(
        texts,
        [[
            "Changes may have been lost from Mar 1, 03:40 to 04:59 UTC",
            "80 of 100 stale documents changed within 79 min."
        ]]
    );
}

#[test]
fn a_window_that_reaches_the_run_is_a_backlog() {
    let titles = list_titles(|n| json!({"changed_at": Timestamp(NOW - n * MINUTE)}));
    assert_eq!(titles, ["Changes have been lost or delayed since Mar 1, 08:21 UTC"]);
}

#[test]
fn uniformly_distributed_losses_are_not_an_outage() {
    let is_outage = |seed: &u64| {
        let mut random = fastrand::Rng::with_seed(*seed);
        let mut timeline = crate::report::analysis::aggregate::Timeline::default();
        for _ in 0..random.u64(MIN_PATTERN_COUNT..200) {
            timeline
                .add(Timestamp(NOW - random.i64(0..1_440 * MINUTE)), KindCounts::new(DriftKind::Stale, 1));
        }
        timeline.find_burst(&LAGGING_KINDS).is_some_and(|burst| {
            burst.counts.total() >= MIN_PATTERN_COUNT && burst.has_ended_by(Timestamp(NOW))
        })
    };
    assert_eq!((0..500).filter(is_outage).count(), 0);
}

#[test]
fn a_field_is_a_cause_unless_it_is_a_stamp_or_one_of_many() {
    assert_eq!(
        list_titles(|_| json!({"fields": ["updated_at", "stock"]})),
        ["Changes to `stock` do not reach the index"]
    );
    assert_eq!(
        list_titles(|_| json!({"kind": "mismatched", "fields": ["tax"]})),
        ["`tax` differs without a stamp change"]
    );
    assert_eq!(find_test_causes(|_| json!({"fields": ["a", "b", "c"]}))[0].pattern, Pattern::Kind);
}

#[test]
fn the_routing_pattern_takes_precedence_over_the_shard_pattern() {
    assert_eq!(list_titles(|_| json!({"shard": 2})), ["Drift is concentrated on shard 2 of `products-1`"]);
    assert_eq!(
        list_titles(|_| json!({"shard": 2, "routing": "acme"})),
        ["Drift is concentrated in the routing `acme`"]
    );
}

#[test]
fn rejections_of_different_documents_count_as_one_cause() {
    let causes = find_test_causes(|n| {
        let detail = format!(
            "HTTP 400: document_parsing_exception: [1:{n}] failed to parse field [price] of type [long] in document with id '{n}'."
        );
        json!({"outcome": "failed", "detail": detail})
    });
    assert_eq!((causes.len(), &*causes[0].title), (1, "The mapping rejects 100 documents"));
    assert!(causes[0].evidence.ends_with("exception: failed to parse field [price] of type [long]`"));
}
