//! What each document request does to the store.

use std::time::Duration;

use bytes::{Buf, BufMut};
use serde_json::json;

use super::frame::{Reply, Responder, opcode};
use super::status::Status;
use crate::Counters;
use crate::clock::to_absolute_expiry;
use crate::store::{Content, Slot, Store};

const MAX_VALUE_BYTES: usize = 20 << 20;
const MAX_LOCK_SECS: u32 = 30;
const DEFAULT_LOCK_SECS: u32 = 15;

/// As a counter's expiry, this means that an absent counter is not to be created.
const DO_NOT_CREATE: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Get,
    GetAndLock,
    GetAndTouch,
    GetMeta,
    LookupIn,
    Set,
    Add,
    Replace,
    Delete,
    Increment,
    Decrement,
    Touch,
    Unlock,
}

type Outcome = Result<(), Status>;

impl Operation {
    pub fn from_opcode(opcode: u8) -> Option<Self> {
        Some(match opcode {
            opcode::GET => Self::Get,
            opcode::GET_AND_LOCK => Self::GetAndLock,
            opcode::GET_AND_TOUCH => Self::GetAndTouch,
            opcode::GET_META => Self::GetMeta,
            opcode::LOOKUP_IN => Self::LookupIn,
            opcode::SET => Self::Set,
            opcode::ADD => Self::Add,
            opcode::REPLACE => Self::Replace,
            opcode::DELETE => Self::Delete,
            opcode::INCREMENT => Self::Increment,
            opcode::DECREMENT => Self::Decrement,
            opcode::TOUCH => Self::Touch,
            opcode::UNLOCK => Self::Unlock,
            _ => return None,
        })
    }

    pub fn select_counter(self, counters: &mut Counters) -> &mut u64 {
        match self {
            Self::Get | Self::GetAndLock | Self::GetAndTouch => &mut counters.gets,
            Self::GetMeta | Self::LookupIn => &mut counters.get_metas,
            _ => &mut counters.mutations,
        }
    }

    /// Sends the reply on success; the caller sends a failure.
    pub fn apply(self, store: &mut Store, key: &[u8], responder: &mut Responder) -> Outcome {
        match self {
            Self::Get => send_body(store, key, None, responder),
            Self::GetMeta => send_meta(store.get_slot(key).ok_or(Status::NotFound)?, responder),
            Self::LookupIn => send_attributes(store.get_live_slot(key).ok_or(Status::NotFound)?, responder),
            Self::GetAndLock => {
                let cas = lock_document(store, key, responder)?;
                send_body(store, key, Some(cas), responder)
            }
            Self::GetAndTouch => {
                touch_document(store, key, responder)?;
                send_body(store, key, None, responder)
            }
            Self::Touch => touch_document(store, key, responder).map(|cas| responder.send_cas(cas)),
            Self::Set | Self::Add | Self::Replace => self.write_document(store, key, responder),
            Self::Increment | Self::Decrement => self.update_counter(store, key, responder),
            Self::Delete => {
                check_writable(store, key, responder.request.cas)?.ok_or(Status::NotFound)?;
                responder.send_cas(store.delete(key));
                Ok(())
            }
            Self::Unlock => unlock_document(store.get_live_slot(key).ok_or(Status::NotFound)?, responder),
        }
    }

    fn write_document(self, store: &mut Store, key: &[u8], responder: &mut Responder) -> Outcome {
        let request = responder.request;
        let mut extras = get_extras(responder, 8)?;
        if request.value.len() > MAX_VALUE_BYTES {
            return Err(Status::TooBig);
        }
        if self == Self::Add && store.get_live_slot(key).is_some() {
            return Err(Status::Exists);
        }
        if check_writable(store, key, request.cas)?.is_none() && self == Self::Replace {
            return Err(Status::NotFound);
        }
        let content = Content::new(request.value, extras.get_u32(), to_absolute_expiry(extras.get_u32()));
        responder.send_cas(store.write(key, content, None));
        Ok(())
    }

    /// A counter's body is its decimal digits. An increment wraps around, and a decrement stops at zero.
    fn update_counter(self, store: &mut Store, key: &[u8], responder: &mut Responder) -> Outcome {
        let mut extras = get_extras(responder, 20)?;
        let (delta, initial, expiry) = (extras.get_u64(), extras.get_u64(), extras.get_u32());
        let (count, flags, expiry) = match check_writable(store, key, responder.request.cas)? {
            None if expiry == DO_NOT_CREATE => return Err(Status::NotFound),
            None => (initial, 0, to_absolute_expiry(expiry)),
            Some(old) => {
                let count: u64 = String::from_utf8_lossy(&old.body).parse().or(Err(Status::NotACounter))?;
                let count = match self {
                    Self::Increment => count.wrapping_add(delta),
                    _ => count.saturating_sub(delta),
                };
                (count, old.flags, old.expiry)
            }
        };
        let cas = store.write(key, Content::new(count.to_string().as_bytes(), flags, expiry), None);
        responder.send(Reply { cas, value: &count.to_be_bytes(), ..Reply::default() });
        Ok(())
    }
}

/// The live content that a write with this CAS may replace. A CAS of zero matches any document
/// that is not locked.
fn check_writable(store: &mut Store, key: &[u8], cas: u64) -> Result<Option<Content>, Status> {
    let Some(slot) = store.get_live_slot(key) else {
        return if cas == 0 { Ok(None) } else { Err(Status::NotFound) };
    };
    match slot.lock_cas() {
        Some(lock_cas) if cas != lock_cas => Err(Status::Locked),
        None if cas != 0 && cas != slot.document.cas => Err(Status::Exists),
        _ => Ok(Some(slot.document.content.clone())),
    }
}

fn send_body(store: &mut Store, key: &[u8], cas: Option<u64>, responder: &mut Responder) -> Outcome {
    let slot = store.get_live_slot(key).ok_or(Status::NotFound)?;
    slot.body_fetches += 1;
    let content = &slot.document.content;
    responder.send(Reply {
        status: Status::Success,
        cas: cas.unwrap_or_else(|| slot.visible_cas()),
        extras: &content.flags.to_be_bytes(),
        value: &content.body,
        is_json: content.is_json,
    });
    Ok(())
}

/// A tombstone and an expired document both succeed, marked as deleted.
fn send_meta(slot: &Slot, responder: &mut Responder) -> Outcome {
    let content = &slot.document.content;
    let mut extras = [0; 21];
    let mut rest = &mut extras[..];
    rest.put_u32((!slot.is_live()).into());
    rest.put_u32(content.flags);
    rest.put_u32(content.expiry);
    rest.put_u64(slot.revision);
    rest.put_u8(content.is_json.into());
    // Only version 2 of the request is answered with the datatype.
    let length = if responder.request.extras == [2] { 21 } else { 20 };
    responder.send(Reply { cas: slot.visible_cas(), extras: &extras[..length], ..Reply::default() });
    Ok(())
}

/// The only supported sub-document lookup: a get of the virtual attribute `$document`.
fn send_attributes(slot: &Slot, responder: &mut Responder) -> Outcome {
    if responder.request.value != b"\xc5\x04\x00\x09$document" {
        return Err(Status::Invalid);
    }
    let (content, cas) = (&slot.document.content, slot.visible_cas());
    let attributes = json!({
        "CAS": format!("{cas:#018x}"),
        "vbucket_uuid": format!("{:#018x}", 0xcf31_e91f_0000 + u64::from(responder.request.vbucket)),
        "seqno": format!("{:#018x}", slot.seqno),
        "revid": slot.revision.to_string(),
        "exptime": content.expiry,
        "flags": content.flags,
        "value_bytes": content.body.len(),
        "datatype": [if content.is_json { "json" } else { "raw" }],
        "deleted": false,
    });
    let (text, mut value) = (attributes.to_string(), Vec::new());
    value.put_u16(Status::Success as u16);
    value.put_u32(text.len() as u32);
    value.put_slice(text.as_bytes());
    responder.send(Reply { cas, value: &value, ..Reply::default() });
    Ok(())
}

fn touch_document(store: &mut Store, key: &[u8], responder: &Responder) -> Result<u64, Status> {
    let expiry = to_absolute_expiry(get_extras(responder, 4)?.get_u32());
    let content = check_writable(store, key, 0)?.ok_or(Status::NotFound)?;
    Ok(store.write(key, Content { expiry, ..content }, None))
}

fn lock_document(store: &mut Store, key: &[u8], responder: &Responder) -> Result<u64, Status> {
    let secs = match get_extras(responder, 4)?.get_u32() {
        secs @ 1..=MAX_LOCK_SECS => secs,
        _ => DEFAULT_LOCK_SECS,
    };
    check_writable(store, key, 0)?;
    store.lock(key, Duration::from_secs(secs.into())).ok_or(Status::NotFound)
}

fn unlock_document(slot: &mut Slot, responder: &mut Responder) -> Outcome {
    if slot.lock_cas().ok_or(Status::NotLocked)? != responder.request.cas {
        return Err(Status::Locked);
    }
    slot.unlock();
    responder.send(Reply::default());
    Ok(())
}

fn get_extras<'a>(responder: &Responder<'a>, length: usize) -> Result<&'a [u8], Status> {
    Some(responder.request.extras).filter(|extras| extras.len() == length).ok_or(Status::Invalid)
}
