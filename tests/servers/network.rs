//! Failover, back-pressure, and servers that hang.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::proxy::Request;
use crate::support::{Proxy, Reply, TestEnvironment, create_product, relay, search};

const HANG_DURATION: Duration = Duration::from_secs(600);

/// The `size` of a request for a page of a scan.
fn get_page_size(request: &Request) -> Option<u64> {
    request
        .body_contains(r#""sort""#)
        .then(|| serde_json::from_slice::<Value>(&request.body).ok()?["size"].as_u64())?
}

#[test]
fn a_run_fails_over_when_a_node_is_down_hangs_or_dies_during_the_scan() {
    let env = TestEnvironment::with_products(500);
    env.put_row("p0", 2, "{}");
    let down = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let hung = Proxy::start(|_| {
        sleep(HANG_DURATION);
        None
    });
    let unavailable = Proxy::start(|_| Reply::error(503, ""));
    let is_dead = AtomicBool::new(false);
    let dying = Proxy::start(move |request| {
        is_dead.fetch_or(request.is_subsequent_page(), SeqCst);
        if is_dead.load(SeqCst) { None } else { request.forward() }
    });
    let urls = json!([format!("http://{down}"), hung.url, unavailable.url, dying.url, search::get_url()]);
    env.set_job_keys(&format!("index = {{url = {urls}, timeout = '3s'}}"));
    let output = env.run("repair --depth full").assert_status("repaired").assert_field("index_count", 500);
    output
        .assert_findings(&["p0 stale repaired"])
        .assert_output_contains("exceeded `index.timeout`")
        .assert_output_contains(&format!("index node {} failed", dying.url));
}

#[test]
fn a_point_in_time_that_died_with_its_node_is_replaced() {
    let (env, dead) = (TestEnvironment::with_products(500), OnceLock::new());
    let _proxy = Proxy::intercept_all(&env, move |_, request| {
        let id = || serde_json::from_slice::<Value>(&request.body).unwrap()["pit"]["id"].take();
        if request.is_subsequent_page() && *dead.get_or_init(id) == id() {
            return Reply::error(503, "no_shard_available_action_exception");
        }
        request.forward()
    });
    let output = env.run("audit --depth full").assert_status("in_sync").assert_field("index_count", 500);
    assert_eq!(output.stderr.matches("restarting the scan of shard").count(), 1);
}

#[test]
fn a_write_whose_reply_is_lost_is_not_sent_to_the_next_node() {
    let env = TestEnvironment::with_products(3);
    env.put_row("p0", 2, "{}");
    let writes = Arc::new(AtomicUsize::new(0));
    let nodes = [writes.clone(), writes.clone()].map(|writes| {
        Proxy::start(move |request| {
            writes.fetch_add(request.is_bulk().into(), SeqCst);
            request.forward().filter(|_| !request.is_bulk())
        })
    });
    env.set_job_keys(&format!("index.url = '{},{}'", nodes[0].url, nodes[1].url));
    env.run("repair").assert_status("repaired").assert_findings(&["p0 stale repaired"]);
    assert_eq!(writes.load(SeqCst), 1);
}

#[test]
fn a_write_waits_for_retry_after_and_follows_a_fresh_read() {
    let env = TestEnvironment::with_products(3);
    env.put_row("p0", 2, r#"{"n": 2}"#);
    let writes = Arc::new(Mutex::new(Vec::new()));
    let recorded = writes.clone();
    let _proxy = Proxy::intercept_all(&env, move |env, request| {
        if !request.is_bulk() {
            return request.forward();
        }
        let mut writes = recorded.lock().unwrap();
        writes.push(Instant::now());
        if writes.len() > 1 {
            return request.forward();
        }
        env.put_row("p0", 3, r#"{"n": 3}"#);
        let mut reply = Reply::error(429, "es_rejected_execution_exception")?;
        reply.headers.insert("retry-after", 2.into());
        Some(reply)
    });
    env.run("repair").assert_status("repaired");
    let [refused, accepted] = writes.lock().unwrap()[..] else { panic!("expected two writes") };
    assert!(accepted - refused >= Duration::from_secs(2));
    assert_eq!(env.get_copy("p0"), json!({"n": 3}));
}

#[test]
fn a_server_that_accepts_one_search_at_a_time_is_rarely_sent_more() {
    let env =
        TestEnvironment::with_index(json!({"settings": {"number_of_shards": 4, "max_result_window": 10}}));
    env.load_documents((0..600).map(create_product));
    let (is_busy, refused) = (AtomicBool::new(false), Arc::new(AtomicUsize::new(0)));
    let counter = refused.clone();
    let _proxy = Proxy::intercept_all(&env, move |_, request| match get_page_size(request) {
        None => request.forward(),
        Some(_) if is_busy.swap(true, SeqCst) => {
            counter.fetch_add(1, SeqCst);
            Reply::error(429, "es_rejected_execution_exception")
        }
        Some(_) => {
            sleep(Duration::from_millis(20));
            request.forward().inspect(|_| is_busy.store(false, SeqCst))
        }
    });
    env.run("audit --depth full")
        .assert_status("in_sync")
        .assert_field("hashed", 600)
        .assert_output_contains("limiting concurrent requests to 1");
    assert!(refused.load(SeqCst) <= 16, "{refused:?} of over 60 pages were refused");
}

#[test]
fn a_page_that_trips_a_circuit_breaker_is_retried_with_a_smaller_size() {
    let env = TestEnvironment::with_products(100);
    let _proxy = Proxy::intercept_all(&env, |_, request| match get_page_size(request) {
        Some(30..) => Reply::error(429, "circuit_breaking_exception"),
        _ => request.forward(),
    });
    env.run("audit --depth full")
        .assert_status("in_sync")
        .assert_field("hashed", 100)
        .assert_field("settled", 0);
}

#[test]
fn pages_and_batches_of_large_documents_are_a_few_megabytes() {
    let env = TestEnvironment::with_index(
        json!({"settings": {"number_of_shards": 1}, "mappings": {"dynamic": false}}),
    );
    env.load_documents((0..400).map(|n| (format!("p{n}"), json!({"text": "x".repeat(50_000)}))));
    env.execute_sql(r#"update {name} set version = 2, doc = jsonb_build_object('text', repeat('y', 50000)) where id < 'p3'"#);
    let largest = Arc::new(AtomicUsize::new(0));
    let recorded = largest.clone();
    let _proxy = Proxy::intercept_all(&env, move |_, request| {
        let reply = request.forward()?;
        recorded.fetch_max(request.body.len().max(reply.body.len()), SeqCst);
        Some(reply)
    });
    env.run("repair --depth full --allow-writes 400")
        .assert_status("repaired")
        .assert_field("outcomes.repaired", 223);
    assert!((4_000_000..=8 << 20).contains(&largest.load(SeqCst)), "{largest:?}");
}

#[test]
fn a_proxy_that_closes_the_connection_on_large_writes_is_sent_smaller_ones() {
    let env = TestEnvironment::with_index(json!({"mappings": {"dynamic": false}}));
    (0..10).for_each(|n| env.put_row(&format!("p{n}"), 1, json!({"text": "x".repeat(100_000)})));
    let _proxy =
        Proxy::intercept_all(&env, |_, request| (request.body.len() < 400_000).then(|| request.forward())?);
    env.run("repair").assert_status("repaired").assert_field("outcomes.repaired", 10);
}

#[test]
fn a_rate_limits_the_scan_of_either_side() {
    let env = TestEnvironment::with_products(300);
    let _proxy = Proxy::intercept_all(&env, |_, request| {
        // One eighth of the rate.
        assert!(get_page_size(request) <= Some(25));
        request.forward()
    });
    // With a transform, a count scans the whole source and none of the index.
    let source = env.set_job_keys("document.transform = '.'").start("audit --depth counts --rate 200");
    env.set_job_keys("source.query = 'select * from {name} limit 1'\nrepair.orphans = 'ignore'")
        .remove_job_key("source.table");
    let index = env.start("audit --depth stamps --rate 200");
    for output in [source.wait(), index.wait()] {
        let output = output.assert_status("in_sync").assert_field("index_count", 300);
        assert!(output.get_field("seconds").as_f64() >= Some(1.35), "{}", output.format_output());
    }
}

#[test]
fn a_rate_limits_reads_and_writes_together_and_is_kept_in_the_next_command() {
    let env = TestEnvironment::with_products(40);
    env.execute_sql(r#"update {name} set version = 2, doc = doc || '{"name": "renamed"}'"#);
    let sent = Arc::new(Mutex::new(Vec::new()));
    let recorded = sent.clone();
    let _proxy = Proxy::intercept_all(&env, move |_, request| {
        let ids = String::from_utf8_lossy(&request.body).matches(r#""_id""#).count();
        recorded.lock().unwrap().extend(std::iter::repeat_n(Instant::now(), ids));
        request.forward()
    });
    let refused = env.run("repair --rate 100").assert_status("drift");
    sent.lock().unwrap().clear();
    env.run_next_command(&refused).assert_status("repaired").assert_field("outcomes.repaired", 40);
    let sent = sent.lock().unwrap();
    // Four batches of 13 ids are sent before any consumes quota, and the first eighth of a second has no wait.
    let minimum = Duration::from_millis(10 * (sent.len() as u64 - 4 * 13 - 13));
    assert!(sent.len() >= 160 && sent[sent.len() - 1] - sent[0] >= minimum, "{} ids", sent.len());
}

#[test]
fn a_rate_limits_sync_and_rebuild() {
    // A sync reads, writes and reads again. A rebuild writes, and scans what it wrote.
    for (command_line, minimum) in [("sync --rate 100", 1.0), ("rebuild --rate 50", 1.4)] {
        let env = TestEnvironment::with_products(40);
        env.execute_sql(r#"update {name} set version = 2, doc = doc || '{"price": -1}'"#);
        let ids = String::from_iter((0..40).map(|n| create_product(n).0 + "\n"));
        let output = env.start_with_input(command_line, ids.as_bytes()).wait().assert_exit_code(0);
        assert!(output.get_field("seconds").as_f64() >= Some(minimum), "{}", output.format_output());
    }
}

/// Both servers hang once the index receives a request that matches `hangs_at`, or PostgreSQL receives
/// a `copy`. `signal`, or else `--timeout`, must still end the run.
fn assert_ends_promptly(hangs_at: fn(&Request) -> bool, signal: Option<&str>) {
    let env = TestEnvironment::with_products(300);
    env.put_row("p0", 2, "{}");
    let ((hang, hung), is_hung) = (channel(), Arc::new(AtomicBool::new(false)));
    let stall = Arc::new(move |begins: bool| {
        if is_hung.fetch_or(begins, SeqCst) || begins {
            hang.send(()).unwrap_or_default();
            sleep(HANG_DURATION);
        }
    });
    let (stall_index, stall_source) = (stall.clone(), stall);
    let proxy = Proxy::start(move |request| {
        stall_index(hangs_at(request));
        request.forward()
    });
    env.set_job_keys(&format!("index.url = '{}'", proxy.url));
    let source_hangs = !hangs_at(&Request { path: "/_bulk".to_owned(), ..Request::default() });
    relay::start_postgres_relay(&env, move |bytes| {
        stall_source(source_hangs && bytes.windows(6).any(|word| word == b"copy ("));
        true
    });
    let (running, limit) = match signal {
        Some(_) => (env.start("repair"), Duration::ZERO),
        None => (env.start("repair --timeout 2s"), Duration::from_secs(2)),
    };
    if let Some(signal) = signal {
        hung.recv_timeout(Duration::from_secs(120)).unwrap();
        running.send_signal(signal);
    }
    let started_at = Instant::now();
    let output = running.wait();
    assert!(
        started_at.elapsed() < limit + Duration::from_secs(10),
        "{:?}: {}",
        started_at.elapsed(),
        output.format_output()
    );
    output.assert_status("incomplete").assert_output_contains("stopped by");
}

#[test]
fn a_signal_or_the_timeout_ends_a_run_within_ten_seconds_while_both_servers_hang() {
    let triggers: [fn(&Request) -> bool; 3] = [|_| true, |_| false, Request::is_bulk];
    std::thread::scope(|scope| {
        for (hangs_at, signal) in
            triggers.into_iter().flat_map(|trigger| [(trigger, Some("TERM")), (trigger, None)])
        {
            scope.spawn(move || assert_ends_promptly(hangs_at, signal));
        }
    });
}
