//! The server's side of PLAIN (RFC 4616) and SCRAM (RFC 5802).

use std::num::NonZeroU32;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::rand::SystemRandom;
use ring::{digest, hmac, pbkdf2, rand};

use crate::{PASSWORD, USERNAME};

pub const MECHANISMS: &str = "SCRAM-SHA512 PLAIN";

/// Far fewer than a real server asks for, so that an unoptimised client connects quickly.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(16).unwrap();

pub fn is_valid_plain_message(message: &[u8]) -> bool {
    message.split(|byte| *byte == 0).skip(1).eq([USERNAME.as_bytes(), PASSWORD.as_bytes()])
}

/// An exchange that awaits the client's proof.
pub struct Scram {
    salted_password: hmac::Key,
    is_known_user: bool,
    nonce: String,
    transcript: String,
}

impl Scram {
    /// Returns the exchange and its challenge. An unknown user is challenged too, and fails later.
    pub fn start(mechanism: &[u8], message: &[u8]) -> Option<(Self, String)> {
        if mechanism != b"SCRAM-SHA512" {
            return None;
        }
        let client_first = str::from_utf8(message).ok()?.splitn(3, ',').nth(2)?;
        let salt = generate_random_bytes()?;
        let nonce = format!(
            "{}{}",
            find_attribute(client_first, "r=")?,
            BASE64_STANDARD.encode(generate_random_bytes()?)
        );
        let challenge = format!("r={nonce},s={},i={ITERATIONS}", BASE64_STANDARD.encode(salt));

        let mut salted = [0; digest::SHA512_OUTPUT_LEN];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA512, ITERATIONS, &salt, PASSWORD.as_bytes(), &mut salted);
        let scram = Self {
            salted_password: hmac::Key::new(hmac::HMAC_SHA512, &salted),
            is_known_user: find_attribute(client_first, "n=")? == USERNAME,
            nonce,
            transcript: format!("{client_first},{challenge}"),
        };
        Some((scram, challenge))
    }

    /// Returns the server's own proof if the client's is valid.
    pub fn finish(self, message: &[u8]) -> Option<String> {
        let (answer, proof) = str::from_utf8(message).ok()?.rsplit_once(",p=")?;
        let transcript = format!("{},{answer}", self.transcript);
        let sign = |key: &[u8]| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA512, key), transcript.as_bytes());

        let client_key = hmac::sign(&self.salted_password, b"Client Key");
        let stored_key = digest::digest(&digest::SHA512, client_key.as_ref());
        let signature = sign(stored_key.as_ref());
        let expected = client_key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b);
        let is_valid = self.is_known_user
            && find_attribute(answer, "r=")? == self.nonce
            && expected.eq(BASE64_STANDARD.decode(proof).ok()?);

        let server_key = hmac::sign(&self.salted_password, b"Server Key");
        is_valid.then(|| format!("v={}", BASE64_STANDARD.encode(sign(server_key.as_ref()))))
    }
}

fn find_attribute<'a>(message: &'a str, prefix: &str) -> Option<&'a str> {
    message.split(',').find_map(|field| field.strip_prefix(prefix))
}

fn generate_random_bytes() -> Option<[u8; 24]> {
    rand::generate(&SystemRandom::new()).ok().map(rand::Random::expose)
}
