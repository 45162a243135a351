//! Status codes, and the error map that describes them to clients.

use serde_json::{Map, Value, json};

#[derive(Clone, Copy, Debug, Default)]
#[repr(u16)]
pub enum Status {
    #[default]
    Success = 0x00,
    NotFound = 0x01,
    Exists = 0x02,
    TooBig = 0x03,
    Invalid = 0x04,
    NotACounter = 0x06,
    NotMyVbucket = 0x07,
    NoBucket = 0x08,
    Locked = 0x09,
    NotLocked = 0x0e,
    AuthError = 0x20,
    AuthContinue = 0x21,
    NoAccess = 0x24,
    UnknownCommand = 0x81,
    TemporaryFailure = 0x86,
    UnknownCollection = 0x88,
    UnknownScope = 0x8c,
}

/// Clients take the attributes as advice on whether to retry.
pub fn build_error_map() -> Vec<u8> {
    let entries: [(Status, &str, &[&str]); 6] = [
        (Status::NotFound, "KEY_ENOENT", &["item-only"]),
        (Status::Exists, "KEY_EEXISTS", &["item-only"]),
        (Status::NotMyVbucket, "NOT_MY_VBUCKET", &["fetch-config", "invalid-input"]),
        (Status::Locked, "LOCKED", &["item-locked", "item-only", "retry-now"]),
        (Status::AuthError, "AUTH_ERROR", &["conn-state-invalidated", "auth"]),
        (Status::TemporaryFailure, "ETMPFAIL", &["temp", "retry-now"]),
    ];
    let describe = |(status, name, attributes): (Status, &str, &[&str])| {
        let entry = json!({"name": name, "desc": format!("{status:?}"), "attrs": attributes});
        (format!("{:x}", status as u16), entry)
    };
    let errors: Map<String, Value> = entries.into_iter().map(describe).collect();
    json!({"version": 2, "revision": 1, "errors": errors}).to_string().into_bytes()
}
