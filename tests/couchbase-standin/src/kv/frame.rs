//! The binary protocol's packets.

use std::io;

use bytes::{Buf, BufMut};

use super::status::Status;

const HEADER_BYTES: usize = 24;
const MAX_BODY_BYTES: usize = 30 << 20;

const REQUEST: u8 = 0x80;
const REQUEST_WITH_FRAMING: u8 = 0x08;
const RESPONSE: u8 = 0x81;

pub mod opcode {
    pub const GET: u8 = 0x00;
    pub const SET: u8 = 0x01;
    pub const ADD: u8 = 0x02;
    pub const REPLACE: u8 = 0x03;
    pub const DELETE: u8 = 0x04;
    pub const INCREMENT: u8 = 0x05;
    pub const DECREMENT: u8 = 0x06;
    pub const NOOP: u8 = 0x0a;
    pub const TOUCH: u8 = 0x1c;
    pub const GET_AND_TOUCH: u8 = 0x1d;
    pub const HELLO: u8 = 0x1f;
    pub const SASL_LIST: u8 = 0x20;
    pub const SASL_AUTH: u8 = 0x21;
    pub const SASL_STEP: u8 = 0x22;
    pub const SELECT_BUCKET: u8 = 0x89;
    pub const GET_AND_LOCK: u8 = 0x94;
    pub const UNLOCK: u8 = 0x95;
    pub const GET_META: u8 = 0xa0;
    pub const GET_CONFIG: u8 = 0xb5;
    pub const GET_COLLECTION_ID: u8 = 0xbb;
    pub const LOOKUP_IN: u8 = 0xd0;
    pub const GET_ERROR_MAP: u8 = 0xfe;
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub opcode: u8,
    pub vbucket: u16,
    pub cas: u64,
    pub extras: &'a [u8],
    pub key: &'a [u8],
    pub value: &'a [u8],
    opaque: u32,
}

impl<'a> Request<'a> {
    /// The first packet and its length, once it has arrived completely. Framing extras are skipped.
    pub fn parse(input: &'a [u8]) -> io::Result<Option<(Self, usize)>> {
        let Some((mut header, rest)) = input.split_at_checked(HEADER_BYTES) else { return Ok(None) };
        let (magic, opcode) = (header.get_u8(), header.get_u8());
        let (framing_len, key_len): (usize, usize) = match magic {
            REQUEST => (0, header.get_u16().into()),
            REQUEST_WITH_FRAMING => (header.get_u8().into(), header.get_u8().into()),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        let (extras_len, _datatype) = (usize::from(header.get_u8()), header.get_u8());
        let (vbucket, body_len) = (header.get_u16(), header.get_u32() as usize);
        let (opaque, cas) = (header.get_u32(), header.get_u64());
        if body_len > MAX_BODY_BYTES || framing_len + extras_len + key_len > body_len {
            return Err(io::ErrorKind::InvalidData.into());
        }

        let Some(body) = rest.get(framing_len..body_len) else { return Ok(None) };
        let (extras, body) = body.split_at(extras_len);
        let (key, value) = body.split_at(key_len);
        let request = Self { opcode, vbucket, cas, extras, key, value, opaque };
        Ok(Some((request, HEADER_BYTES + body_len)))
    }

    /// Splits the key into its collection's id, an unsigned LEB128, and the document's key.
    pub fn split_collection_and_key(&self) -> Option<(u32, &'a [u8])> {
        let last = self.key.iter().take(5).position(|byte| byte & 0x80 == 0)?;
        let (prefix, key) = self.key.split_at(last + 1);
        Some((prefix.iter().rev().fold(0, |id, byte| id << 7 | u32::from(byte & 0x7f)), key))
    }
}

#[derive(Default)]
pub struct Reply<'a> {
    pub status: Status,
    pub cas: u64,
    pub extras: &'a [u8],
    pub value: &'a [u8],
    pub is_json: bool,
}

/// Where the reply to one request goes.
pub struct Responder<'a> {
    pub request: &'a Request<'a>,
    /// A client that did not ask for the JSON datatype must not be sent it.
    pub marks_json: bool,
    pub output: &'a mut Vec<u8>,
}

impl Responder<'_> {
    pub fn send(&mut self, reply: Reply) {
        let output = &mut *self.output;
        let datatype = u8::from(reply.is_json && self.marks_json);
        output.put_slice(&[RESPONSE, self.request.opcode, 0, 0, reply.extras.len() as u8, datatype]);
        output.put_u16(reply.status as u16);
        output.put_u32((reply.extras.len() + reply.value.len()) as u32);
        output.put_u32(self.request.opaque);
        output.put_u64(reply.cas);
        output.put_slice(reply.extras);
        output.put_slice(reply.value);
    }

    pub fn send_value(&mut self, status: Status, value: &[u8]) {
        self.send(Reply { status, value, ..Reply::default() });
    }

    pub fn send_json(&mut self, status: Status, value: &[u8]) {
        self.send(Reply { status, value, is_json: true, ..Reply::default() });
    }

    pub fn send_cas(&mut self, cas: u64) {
        self.send(Reply { cas, ..Reply::default() });
    }
}
