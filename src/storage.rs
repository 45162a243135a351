//! Persistent file storage: a local directory, or a prefix in S3, GCS or Azure Blob Storage.

use std::fmt;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::aws::AmazonS3ConfigKey;
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::buffered::BufWriter;
use object_store::client::{HttpError, HttpErrorKind};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{
    Attribute, Attributes, ClientConfigKey, ClientOptions, GetOptions, GetRange, GetResultPayload,
    ObjectStore, ObjectStoreExt, PutMode, RetryConfig, RetryError,
};
use serde::Deserialize;
use strum::{Display, EnumString};
use tokio::io::{AsyncBufRead, AsyncWriteExt};

use crate::error::{Error, Result, get_root_cause, iterate_causes};
use crate::net::aws_sigv4;
use crate::util::spill::TempSpaceReservation;

/// The same duration as the retry policy in [`crate::net::retry`].
const RETRY_TIMEOUT: Duration = Duration::from_secs(15);
/// A transfer fails if it stalls for the read timeout. The total is effectively unlimited, because a ledger can
/// have gigabytes.
const TIMEOUTS: [(ClientConfigKey, &str); 2] =
    [(ClientConfigKey::Timeout, "366days"), (ClientConfigKey::ReadTimeout, "60s")];
/// Each part of a multipart upload is buffered in memory.
const MAX_CONCURRENT_UPLOAD_PARTS: usize = 2;
const ENVIRONMENT_ADVICE: &str = "Check the endpoint and the credentials in the environment.";
const WRONG_REGION_ADVICE: &str = "Set AWS_REGION to the bucket's region.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Cloud {
    S3,
    Gs,
    Az,
}

/// A path, or an `s3://`, `gs://` or `az://` URL. It contains no secret: credentials come from the environment.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Location {
    Directory(PathBuf),
    Bucket { cloud: Cloud, bucket: String, prefix: Key },
}

impl FromStr for Location {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED_FORMS: &str =
            "expected a directory, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix";
        let Some((scheme, rest)) = text.split_once("://") else {
            return if text.is_empty() { Err(EXPECTED_FORMS) } else { Ok(Self::Directory(text.into())) };
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.contains([':', '@']) || rest.contains('?') {
            return Err(
                "the URL must have only a bucket and a prefix, because credentials and endpoints come from the environment",
            );
        }
        let is_name =
            !bucket.is_empty() && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        Ok(Self::Bucket {
            cloud: scheme.parse().ok().filter(|_| is_name).ok_or(EXPECTED_FORMS)?,
            bucket: bucket.to_owned(),
            prefix: Key::parse(prefix)
                .map_err(|_| "the prefix must not have an empty, `.` or `..` segment")?,
        })
    }
}

impl TryFrom<String> for Location {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(path) => path.display().fmt(f),
            Self::Bucket { cloud, bucket, prefix } if prefix.is_root() => write!(f, "{cloud}://{bucket}"),
            Self::Bucket { cloud, bucket, prefix } => write!(f, "{cloud}://{bucket}/{prefix}"),
        }
    }
}

impl Location {
    pub fn join(&self, name: &str) -> Self {
        match self {
            Self::Directory(path) => Self::Directory(path.join(name)),
            Self::Bucket { cloud, bucket, prefix } => {
                Self::Bucket { cloud: *cloud, bucket: bucket.clone(), prefix: join_key(prefix, name) }
            }
        }
    }

    pub fn as_directory(&self) -> Option<&Path> {
        match self {
            Self::Directory(path) => Some(path),
            Self::Bucket { .. } => None,
        }
    }

    /// Sends no request, and creates nothing.
    pub fn open(&self) -> Result<Store> {
        let (objects, prefix) = match self {
            Self::Directory(path) => {
                let local: Arc<dyn ObjectStore> = Arc::new(LocalFileSystem::new().with_fsync(true));
                let prefix = resolve_path(path)
                    .and_then(|path| Key::from_absolute_path(path).map_err(io::Error::other));
                prefix.map(|prefix| (local, prefix)).map_err(|error| {
                    Error::usage(error.to_string())
                        .with_advice("Choose a directory that this user can access.")
                })
            }
            Self::Bucket { cloud, bucket, prefix } => {
                build_client(*cloud, bucket).map(|objects| (objects, prefix.clone()))
            }
        }
        .map_err(|error| error.with_context(format!("cannot use {self}")))?;
        Ok(Store { location: self.clone(), objects, prefix })
    }
}

fn build_client(cloud: Cloud, bucket: &str) -> Result<Arc<dyn ObjectStore>> {
    let retry = RetryConfig { max_retries: 5, retry_timeout: RETRY_TIMEOUT, ..RetryConfig::default() };
    let convert_error =
        |error: object_store::Error| Error::usage(error.to_string()).with_advice(ENVIRONMENT_ADVICE);
    // The three builders share no trait. A timeout from the environment takes precedence.
    macro_rules! build {
        ($builder:expr, $config_key:ident) => {{
            let mut builder = $builder.with_retry(retry);
            for (key, value) in TIMEOUTS {
                let default = ClientOptions::new().get_config_value(&key);
                if builder.get_config_value(&$config_key::Client(key)) == default {
                    builder = builder.with_config($config_key::Client(key), value);
                }
            }
            Arc::new(builder.build().map_err(convert_error)?)
        }};
    }
    Ok(match cloud {
        Cloud::S3 => build!(aws_sigv4::load_environment()?.with_bucket_name(bucket), AmazonS3ConfigKey),
        Cloud::Gs => build!(GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket), GoogleConfigKey),
        Cloud::Az => build!(MicrosoftAzureBuilder::from_env().with_container_name(bucket), AzureConfigKey),
    })
}

/// Returns the absolute path without symbolic links or `..`. Its last components need not exist.
fn resolve_path(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.canonicalize(), path.parent().zip(path.file_name())) {
        (Err(error), Some((parent, name))) if error.kind() == io::ErrorKind::NotFound => {
            Ok(resolve_path(parent)?.join(name))
        }
        (found, _) => found,
    }
}

/// `Key::join` would percent-encode a name from a listing again, so the key would not match the object.
fn join_key(prefix: &Key, name: &str) -> Key {
    Key::parse(format!("{prefix}/{name}")).unwrap_or_else(|_| prefix.clone().join(name))
}

/// An opened [`Location`]. A retryable failure gives a transient error, and any other rejection by the server
/// gives a usage error.
#[derive(Clone, Debug)]
pub struct Store {
    pub location: Location,
    pub objects: Arc<dyn ObjectStore>,
    pub prefix: Key,
}

impl Store {
    pub fn join(&self, name: &str) -> Self {
        Self { location: self.location.join(name), objects: self.objects.clone(), prefix: self.get_key(name) }
    }

    pub fn get_key(&self, name: &str) -> Key {
        join_key(&self.prefix, name)
    }

    /// Whether both refer to the same location, even through different paths.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let are_local = self.location.as_directory().and(other.location.as_directory()).is_some();
        self.location == other.location || are_local && self.prefix == other.prefix
    }

    /// Returns the sorted names of the immediate subdirectories.
    pub async fn list_directories(&self) -> Result<Vec<String>> {
        let listing = self.objects.list_with_delimiter(Some(&self.prefix)).await;
        let prefixes = listing.map_err(|error| self.convert_error("list", "", &error))?.common_prefixes;
        let mut names = Vec::from_iter(prefixes.iter().filter_map(|key| Some(key.filename()?.to_owned())));
        names.sort();
        Ok(names)
    }

    /// Returns the file itself if it is local, or else a temporary copy with the object's modification time.
    /// Returns `None` if the file does not exist.
    pub async fn download(&self, name: &str) -> Result<Option<File>> {
        let download = async {
            let found = match self.objects.get(&self.get_key(name)).await {
                Err(object_store::Error::NotFound { .. }) => return Ok(None),
                found => found?,
            };
            let (version, mut chunks) = match found.payload {
                GetResultPayload::File(file, _) => return Ok(Some(file)),
                GetResultPayload::Stream(chunks) => (found.meta.e_tag, chunks),
            };
            let (mut file, reservation, mut requested_offset) =
                (tempfile::tempfile()?, TempSpaceReservation::default(), 0);
            loop {
                match chunks.try_next().await {
                    Ok(Some(chunk)) => {
                        reservation.add_bytes(chunk.len() as u64).and_then(|_| file.write_all(&chunk))?
                    }
                    Ok(None) => {
                        file.set_modified(found.meta.last_modified.into())?;
                        return file.rewind().map(|()| Some(file));
                    }
                    // The library resumes only within `RETRY_TIMEOUT` of the start. This resumes while the offset advances.
                    Err(error) => {
                        let offset = file.stream_position()?;
                        if version.is_none() || offset == std::mem::replace(&mut requested_offset, offset) {
                            return Err(error.into());
                        }
                        let (range, if_match) = (Some(GetRange::Offset(offset)), version.clone());
                        let rest = GetOptions { range, if_match, ..GetOptions::default() };
                        chunks = self.objects.get_opts(&self.get_key(name), rest).await?.into_stream();
                    }
                }
            }
        };
        download.await.map_err(|error: io::Error| self.convert_error("read", name, &error))
    }

    /// Atomically creates or replaces a file of any size.
    pub async fn upload(&self, name: &str, file: File) -> Result<()> {
        self.write_stream(name, tokio::io::BufReader::with_capacity(1 << 20, tokio::fs::File::from_std(file)))
            .await
    }

    /// Atomically creates or replaces a small file.
    pub async fn write(&self, name: &str, content: impl Into<Bytes>) -> Result<()> {
        let content: Bytes = content.into();
        self.write_stream(name, &content[..]).await
    }

    async fn write_stream(&self, name: &str, mut reader: impl AsyncBufRead + Unpin) -> Result<()> {
        let mut writer = self.create_writer(name);
        let sent = async {
            tokio::io::copy_buf(&mut reader, &mut writer).await?;
            writer.shutdown().await
        };
        let Err(error) = sent.await else { return Ok(()) };
        // The parts of an unfinished upload are billed until they are removed.
        let _ = writer.abort().await;
        Err(self.convert_error("write", name, &error))
    }

    /// Atomically creates a small file unless it exists. Returns the file's content in both cases.
    pub async fn write_if_absent(&self, name: &str, content: String) -> Result<String> {
        let key = self.get_key(name);
        match self.objects.put_opts(&key, content.clone().into(), PutMode::Create.into()).await {
            Ok(_) => Ok(content),
            Err(object_store::Error::AlreadyExists { .. }) => {
                let file = self.download(name).await?.ok_or(io::ErrorKind::NotFound.into());
                file.and_then(io::read_to_string).map_err(|error| self.convert_error("read", name, &error))
            }
            Err(error) => Err(self.convert_error("write", name, &error)),
        }
    }

    /// Succeeds if the file does not exist.
    pub async fn delete(&self, name: &str) -> Result<()> {
        match self.objects.delete(&self.get_key(name)).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.convert_error("delete", name, &error)),
        }
    }

    fn create_writer(&self, name: &str) -> BufWriter {
        let writer = BufWriter::new(self.objects.clone(), self.get_key(name))
            .with_max_concurrency(MAX_CONCURRENT_UPLOAD_PARTS);
        // With a content type, a browser displays the file instead of downloading it.
        let content_type = match name.rsplit('.').next() {
            _ if self.location.as_directory().is_some() => return writer,
            Some("html") => "text/html; charset=utf-8",
            Some("json") => "application/json",
            Some("csv") => "text/csv; charset=utf-8",
            Some("ndjson" | "prom") => "text/plain; charset=utf-8",
            _ => return writer,
        };
        writer.with_attributes(Attributes::from_iter([(Attribute::ContentType, content_type)]))
    }

    /// Includes the response's status and error code, but not its body, which may quote a signed request.
    pub fn convert_error(&self, verb: &str, name: &str, error: &(dyn std::error::Error + 'static)) -> Error {
        let location = if name.is_empty() { self.location.clone() } else { self.location.join(name) };
        let prefix = format!("cannot {verb} {location}");
        let response = iterate_causes(error).find_map(|cause| cause.downcast_ref::<RetryError>());
        let Some((status, response)) = response.and_then(RetryError::status).zip(response) else {
            let cause = format!("{prefix}: {}", get_root_cause(error));
            let http_error = iterate_causes(error).find_map(|cause| cause.downcast_ref::<HttpError>());
            return match http_error.map(HttpError::kind) {
                Some(HttpErrorKind::InvalidRequest) => Error::usage(cause).with_advice(ENVIRONMENT_ADVICE),
                Some(_) => {
                    Error::transient(cause).with_advice("Check that the storage service is reachable.")
                }
                // For a bucket in another region, S3 returns a redirect without a `Location` header.
                None if response.is_some() => {
                    Error::usage(format!("{prefix}: HTTP redirect")).with_advice(WRONG_REGION_ADVICE)
                }
                None => Error::failed(cause)
                    .with_advice("Check the path, its permissions and the free disk space."),
            };
        };
        let code = response.body().and_then(|body| body.split_once("<Code>")?.1.split('<').next());
        let (status, code) = (status.as_u16(), code.unwrap_or_default());
        let cause = format!("{prefix}: HTTP {status} {code:.60}");
        let advice = match (status, code) {
            (200..300 | 408 | 409 | 412 | 429 | 500.., _) | (_, "RequestTimeout") => {
                return Error::transient(cause.trim_end())
                    .with_advice("Check the storage service, then run again.");
            }
            (300..=399, _) | (_, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException") => {
                WRONG_REGION_ADVICE
            }
            (_, "ExpiredToken" | "TokenRefreshRequired" | "InvalidToken") => "Renew the credentials.",
            (401 | 403, _) => "Check the credentials and their permissions.",
            (404, _) => "Create the bucket, or correct its name.",
            _ => "Check the bucket's name, its region and the credentials.",
        };
        Error::usage(cause.trim_end()).with_advice(advice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_round_trips_through_its_text() {
        for text in ["reports", "../a b/%20", "s3://bucket", "gs://a.b/c d/%20", "az://container/a/b"] {
            assert_eq!(text.parse::<Location>().unwrap().to_string(), text);
        }
        assert_eq!("s3://bucket/a/".parse::<Location>().unwrap().join("b").to_string(), "s3://bucket/a/b");
        assert_eq!("s3://bucket".parse::<Location>().unwrap().join("b").to_string(), "s3://bucket/b");
    }

    #[test]
    fn an_invalid_url_is_not_parsed_as_a_directory() {
        for text in
            ["", "s4://bucket", "https://host/a", "s3://", "s3://b/../a", "s3://k:s@b", "az://c/a?sig=1"]
        {
            assert!(text.parse::<Location>().is_err(), "{text}");
        }
    }

    #[tokio::test]
    async fn a_directory_store_resolves_its_path_and_preserves_names() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("a")).unwrap();
        let store = Location::Directory(root.path().join("a/../new")).open().unwrap();
        store.join("50% [é]").write("file.json", "{}").await.unwrap();
        assert_eq!(std::fs::read(root.path().join("new/50% [é]/file.json")).unwrap(), b"{}");
        assert_eq!(store.list_directories().await.unwrap(), ["50% [é]"]);
        assert!(store.download("absent").await.unwrap().is_none());
        assert!(store.is_same_as(&Location::Directory(root.path().join("new")).open().unwrap()));
    }
}
