//! Each way to connect to Redis, on real servers. `scripts/test` starts them and names them in the environment.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use trueup::commands::runner::connections::connect_key_value_store;
use trueup::error::Result;
use trueup::job::JobFile;
use trueup::kv::{KeyValueEntry, KeyValueStore, StreamEvent};

const MINUTE: Duration = Duration::from_secs(60);

fn get_variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run these tests with scripts/test"))
}

fn run_redis_command<T: redis::FromRedisValue>(command: &str, arguments: impl redis::ToRedisArgs) -> T {
    let client = redis::Client::open(get_variable("TRUEUP_TEST_REDIS")).unwrap();
    redis::cmd(command).arg(arguments).query(&mut client.get_connection().unwrap()).unwrap()
}

/// The keys of a `[gate]` that trusts `ca` and presents the client certificate `client`.
fn format_tls_keys(url: &str, ca: &str, client: &str) -> String {
    let directory = get_variable("TRUEUP_SERVERS_RUN") + "/certificates";
    format!(
        "url = '{url}'\npassword = 'password'\nca_file = '{directory}/{ca}.pem'\n\
         cert_file = '{directory}/{client}.pem'\nkey_file = '{directory}/{client}.key'"
    )
}

async fn connect(gate: &str) -> Result<Arc<dyn KeyValueStore>> {
    trueup::net::tls::install_provider();
    let job = format!(
        "name = 'job'
         source = {{kind = 'file', path = 'export', id = 'id'}}
         index = {{url = 'unused', alias = 'products'}}
         [gate]\nkey = '{{id}}'\ntimeout = '30s'\n{gate}"
    );
    let job = JobFile::parse(Path::new("job.toml"), &job, &|_| None)?.job;
    connect_key_value_store(job.gate.unwrap().redis_config()).await
}

/// Sends every command, with more keys than fit in one command, so that both nodes of a Cluster are used.
async fn assert_commands_work(gate: &str) {
    let (store, name) = (connect(gate).await.unwrap(), format!("t{:x}", fastrand::u64(..)));
    let names = Vec::from_iter((0..700).map(|n| format!("{name}: ç\r\n{n}")));
    let keys = Vec::from_iter(names.iter().map(String::as_str));
    store.set(&keys[..600], "mine", MINUTE).await.unwrap();
    store.set(&keys[..100], "theirs", MINUTE).await.unwrap();
    let entry = |key: &String| KeyValueEntry { key: key.clone(), value: key.clone(), ttl: MINUTE };
    store.compare_and_set("mine", &Vec::from_iter(names.iter().map(entry))).await.unwrap();
    store.delete(&keys[50..550]).await.unwrap();
    let expected = |(n, key): (usize, &&str)| match n {
        ..50 => Some(b"theirs".to_vec()),
        550..600 => Some(key.as_bytes().to_vec()),
        _ => None,
    };
    assert_eq!(store.get(&keys).await.unwrap(), Vec::from_iter(keys.iter().enumerate().map(expected)));
    assert_eq!(store.get(&[]).await.unwrap(), []);

    let events = [StreamEvent { id: "p1", alias: "products", key: "k" }; 2];
    store.append_events(&name, 10, &events).await.unwrap();
    let error = store.append_events(keys[0], 10, &events).await.unwrap_err().to_string();
    assert!(error.contains("WRONGTYPE") || error.contains("wrong kind"), "{error}");
    store.delete(&[&name]).await.unwrap();
}

#[tokio::test]
async fn commands_work_over_tcp() {
    assert_commands_work(&format!("url = '{}'", get_variable("TRUEUP_TEST_REDIS"))).await;
}

#[tokio::test]
async fn commands_work_over_a_unix_socket() {
    let (_, path): (String, String) = run_redis_command("CONFIG", ("GET", "unixsocket"));
    assert_commands_work(&format!("url = 'unix://{path}?db=1'")).await;
}

#[tokio::test]
async fn the_documented_privileges_suffice_and_a_closed_connection_is_reopened() {
    let (url, user) = (get_variable("TRUEUP_TEST_REDIS"), format!("u{:x}", fastrand::u64(..)));
    let privileges =
        ["on", ">p@ss word", "~*", "+ping", "+get", "+mget", "+set", "+eval", "+unlink", "+xadd"];
    run_redis_command::<()>("ACL", ("SETUSER", &user, &privileges[..]));
    assert_commands_work(&format!("url = '{}'", url.replace("://", &format!("://{user}:p%40ss%20word@"))))
        .await;
    let store =
        connect(&format!("url = '{url}'\nusername = '{user}'\npassword = 'p@ss word'")).await.unwrap();
    assert!(run_redis_command::<u32>("CLIENT", ("KILL", "USER", &user)) > 0);
    store.ping().await.unwrap();
    run_redis_command::<()>("ACL", ("DELUSER", &user));
}

#[tokio::test]
async fn commands_work_over_tls_with_a_password_and_a_client_certificate() {
    let url = get_variable("TRUEUP_TEST_REDIS_SECURED");
    assert_commands_work(&format_tls_keys(&url, "ca", "client")).await;
    for (ca, client) in [("other-ca", "client"), ("ca", "stranger")] {
        connect(&format_tls_keys(&url, ca, client)).await.unwrap().ping().await.unwrap_err();
    }
    for password in ["password = 'hunter2'", ""] {
        let error =
            connect(&format_tls_keys(&url, "ca", "client").replace("password = 'password'", password))
                .await
                .err()
                .unwrap();
        assert!(error.is_job() && !error.to_string().contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn commands_work_on_a_cluster_through_either_node() {
    for url in get_variable("TRUEUP_TEST_REDIS_CLUSTER").split(' ') {
        assert_commands_work(&format_tls_keys(url, "ca", "client")).await;
    }
}

#[tokio::test]
async fn each_invalid_url_is_explained_without_its_password() {
    let url = get_variable("TRUEUP_TEST_REDIS_SECURED");
    for (gate, expected) in [
        (format!("url = '{}'", url.replace("rediss://", "https://:hunter2@")), "Use the form redis://"),
        (format!("url = '{url}#insecure'"), "TLS is always verified"),
        (format_tls_keys(&url.replace("rediss:", "redis:"), "ca", "client"), "must begin with rediss://"),
        (format_tls_keys(&url, "absent", "client"), "cannot read certificates"),
        (format!("url = '{url}'\nkey_file = 'client.key'"), "needs a cert_file"),
    ] {
        let error = connect(&gate).await.err().unwrap().to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn each_invalid_section_is_reported_at_its_key() {
    for (section, expected) in [
        ("[gate]\nkey = 'fp'", "line 6: gate.key: each document needs its own key"),
        ("[gate]\nkey = 'fp:{id'", "gate.key: a `{` in `fp:{id` is not closed"),
        ("[gate]\nkey = '{id}'\nttl = '0s'", "line 7: gate.ttl"),
        ("[gate]\nkey = '{id}'\ntll = '1d'", "Did you mean `ttl`"),
        ("[cache]", "Add `keys`, `stream` or both"),
        ("[cache]\nkeys = ['{seller.id}', '{shop}']", "`shop` is not indexed"),
        ("[cache]\nstream = 's'\nrate = 0", "cache.rate"),
    ] {
        let job = format!(
            "name = 'job'
             source = {{kind = 'file', path = 'export', id = 'id'}}
             index = {{url = 'unused', alias = 'products'}}
             document.fields = ['seller']
             {section}
             url = 'unused'"
        );
        let error = JobFile::parse("job.toml".as_ref(), &job, &|_| None).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
