//! One connection's handshake, and the routing of its document requests.

use std::io;
use std::time::Duration;

use super::documents::Operation;
use super::frame::{Reply, Request, Responder, opcode};
use super::sasl::{self, Scram};
use super::status::{Status, build_error_map};
use crate::cluster::{Cluster, DEFAULT_NAME, MissingResource};
use crate::{Fault, lock};

const MAX_KEY_BYTES: usize = 250;

mod feature {
    const TCP_NO_DELAY: u16 = 0x03;
    const EXTENDED_ERRORS: u16 = 0x07;
    const SELECT_BUCKET: u16 = 0x08;
    const UNORDERED: u16 = 0x0e;
    const FRAMING: u16 = 0x10;
    pub const JSON: u16 = 0x0b;
    pub const COLLECTIONS: u16 = 0x12;

    pub const SUPPORTED_FEATURES: [u16; 7] =
        [TCP_NO_DELAY, EXTENDED_ERRORS, SELECT_BUCKET, UNORDERED, FRAMING, JSON, COLLECTIONS];
}

pub struct Session<'a> {
    cluster: &'a Cluster,
    node: usize,
    features: Vec<u16>,
    authenticated: bool,
    scram: Option<Scram>,
    bucket: Option<String>,
    /// The delay that a fault adds to the current batch of replies.
    pub injected_delay: Duration,
}

impl<'a> Session<'a> {
    pub fn new(cluster: &'a Cluster, node: usize, authenticated: bool) -> Self {
        Self {
            cluster,
            node,
            features: Vec::new(),
            authenticated,
            scram: None,
            bucket: None,
            injected_delay: Duration::ZERO,
        }
    }

    /// Appends the reply to `output`. An error ends the connection.
    pub fn handle_request(&mut self, request: &Request, output: &mut Vec<u8>) -> io::Result<()> {
        let marks_json = self.features.contains(&feature::JSON);
        let responder = &mut Responder { request, marks_json, output };
        let outcome = match Operation::from_opcode(request.opcode) {
            None => self.handle_control_request(responder),
            Some(_) if !self.authenticated => Err(Status::NoAccess),
            Some(operation) => {
                self.cluster.update_counters(|counters| *operation.select_counter(counters) += 1);
                let fault = lock(&self.cluster.kv_faults).next_request();
                if fault == Some(Fault::KvMovedVbucket) {
                    lock(&self.cluster.topology).move_vbucket(request.vbucket);
                }
                if let Some(Fault::KvSlowReply(delay)) = fault {
                    self.injected_delay = delay;
                }
                match fault {
                    Some(Fault::KvDropConnection) => return Err(io::ErrorKind::ConnectionAborted.into()),
                    Some(Fault::KvNoReply) => Ok(()),
                    Some(Fault::KvTemporaryFailure) => Err(Status::TemporaryFailure),
                    _ => self.route_operation(operation, responder),
                }
            }
        };
        if let Err(status) = outcome {
            self.send_error(status, responder);
        }
        Ok(())
    }

    fn send_error(&self, status: Status, responder: &mut Responder) {
        match status {
            Status::NotMyVbucket => {
                self.cluster.update_counters(|counters| counters.not_my_vbucket += 1);
                responder.send_json(status, &self.build_config());
            }
            Status::UnknownCollection | Status::UnknownScope => {
                let context = format!(r#"{{"manifest_uid":"{:x}"}}"#, self.cluster.manifest_uid());
                responder.send_json(status, context.as_bytes());
            }
            Status::AuthError => {
                self.cluster.update_counters(|counters| counters.auth_failures += 1);
                responder.send_value(status, b"");
            }
            _ => responder.send_value(status, b""),
        }
    }

    fn handle_control_request(&mut self, responder: &mut Responder) -> Result<(), Status> {
        let request = responder.request;
        match request.opcode {
            opcode::NOOP => responder.send(Reply::default()),
            opcode::HELLO => responder.send_value(Status::Success, &self.negotiate_features(request.value)),
            opcode::GET_ERROR_MAP => responder.send_value(Status::Success, &build_error_map()),
            opcode::SASL_LIST => responder.send_value(Status::Success, sasl::MECHANISMS.as_bytes()),
            opcode::SASL_AUTH | opcode::SASL_STEP => {
                let (status, message) = self.authenticate(request).ok_or(Status::AuthError)?;
                responder.send_value(status, message.as_bytes());
            }
            _ if !self.authenticated => return Err(Status::NoAccess),
            opcode::SELECT_BUCKET => {
                let bucket = String::from_utf8_lossy(request.key);
                // Couchbase does not tell a user whether a bucket that it cannot use exists.
                self.cluster
                    .find_collection([&bucket, DEFAULT_NAME, DEFAULT_NAME])
                    .or(Err(Status::NoAccess))?;
                self.bucket = Some(bucket.into_owned());
                responder.send(Reply::default());
            }
            opcode::GET_CONFIG => responder.send_json(Status::Success, &self.build_config()),
            opcode::GET_COLLECTION_ID => {
                let id = self.get_collection_id(request)?;
                let extras = [&self.cluster.manifest_uid().to_be_bytes()[..], &id.to_be_bytes()].concat();
                responder.send(Reply { extras: &extras, ..Reply::default() });
            }
            _ => return Err(Status::UnknownCommand),
        }
        Ok(())
    }

    fn negotiate_features(&mut self, requested: &[u8]) -> Vec<u8> {
        let requested = requested.as_chunks().0.iter().copied().map(u16::from_be_bytes);
        self.features = requested.filter(|feature| feature::SUPPORTED_FEATURES.contains(feature)).collect();
        self.features.iter().flat_map(|feature| feature.to_be_bytes()).collect()
    }

    fn authenticate(&mut self, request: &Request) -> Option<(Status, String)> {
        self.authenticated = false;
        let message = match (request.opcode, request.key) {
            (opcode::SASL_STEP, _) => self.scram.take()?.finish(request.value)?,
            (_, b"PLAIN") => sasl::is_valid_plain_message(request.value).then(String::new)?,
            (_, mechanism) => {
                let (scram, challenge) = Scram::start(mechanism, request.value)?;
                self.scram = Some(scram);
                return Some((Status::AuthContinue, challenge));
            }
        };
        self.authenticated = true;
        Some((Status::Success, message))
    }

    /// The path is `scope.collection`, in the value or, from older clients, in the key.
    fn get_collection_id(&self, request: &Request) -> Result<u32, Status> {
        let bucket = self.bucket.as_deref().ok_or(Status::NoBucket)?;
        let path = if request.value.is_empty() { request.key } else { request.value };
        let path = String::from_utf8_lossy(path);
        let (scope, collection) = path.split_once('.').ok_or(Status::Invalid)?;
        let [scope, collection] =
            [scope, collection].map(|name| if name.is_empty() { DEFAULT_NAME } else { name });
        match self.cluster.find_collection([bucket, scope, collection]) {
            Ok(collection) => Ok(collection.id()),
            Err(MissingResource::Collection) => Err(Status::UnknownCollection),
            Err(MissingResource::Scope | MissingResource::Bucket) => Err(Status::UnknownScope),
        }
    }

    fn route_operation(&self, operation: Operation, responder: &mut Responder) -> Result<(), Status> {
        let request = responder.request;
        let bucket = self.bucket.as_deref().ok_or(Status::NoBucket)?;
        let (id, key) = if self.features.contains(&feature::COLLECTIONS) {
            request.split_collection_and_key().ok_or(Status::Invalid)?
        } else {
            (0, request.key)
        };
        if key.is_empty() || key.len() > MAX_KEY_BYTES {
            return Err(Status::Invalid);
        }
        if lock(&self.cluster.topology).get_owner(request.vbucket) != Some(self.node) {
            return Err(Status::NotMyVbucket);
        }
        let collection = self.cluster.find_collection_by_id(bucket, id).ok_or(Status::UnknownCollection)?;
        operation.apply(&mut collection.lock_store(), key, responder)
    }

    fn build_config(&self) -> Vec<u8> {
        lock(&self.cluster.topology).build_config(self.node, self.bucket.as_deref())
    }
}
