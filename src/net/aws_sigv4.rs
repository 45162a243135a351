//! Signature Version 4, for Amazon OpenSearch Service.

use bytes::Bytes;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsAuthorizer, AwsCredentialProvider};
use object_store::client::HttpRequest;
use reqwest::header::HeaderMap;
use url::Url;

use crate::error::{Error, Result, get_root_cause};

const KEY: &str = "index.aws_region";

pub struct Signer {
    region: String,
    credentials: AwsCredentialProvider,
}

/// Reads the AWS settings from the environment.
///
/// The last credential provider of `object_store` is the instance metadata service, and it ignores
/// `AWS_EC2_METADATA_DISABLED`. So this fails if that variable is true and no other provider is configured.
pub fn load_environment() -> Result<AmazonS3Builder> {
    use AmazonS3ConfigKey::*;
    let builder = AmazonS3Builder::from_env();
    let providers: [&[AmazonS3ConfigKey]; 4] = [
        &[AccessKeyId],
        &[WebIdentityTokenFile, RoleArn],
        &[ContainerCredentialsRelativeUri],
        &[ContainerCredentialsFullUri, ContainerAuthorizationTokenFile],
    ];
    let has_provider =
        providers.iter().any(|keys| keys.iter().all(|key| builder.get_config_value(key).is_some()));
    let is_metadata_disabled =
        std::env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    if is_metadata_disabled && !has_provider {
        let cause = "there are no AWS credentials in the environment, and AWS_EC2_METADATA_DISABLED is true";
        let advice = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or assign a role to the pod.";
        return Err(Error::usage(cause).with_advice(advice));
    }
    Ok(builder)
}

impl Signer {
    pub fn new(region: &str) -> Result<Self> {
        if region.is_empty() || !region.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')) {
            return Err(Error::job(KEY, "the value is not a region name")
                .with_advice("Use a name such as eu-west-1."));
        }
        // `object_store` exposes its credential chain only through a store. No request is sent to the bucket.
        let store = load_environment().map_err(|error| error.with_key(KEY))?;
        let store = store.with_region(region).with_bucket_name("unused").build();
        let store = store.map_err(|error| {
            Error::job(KEY, format!("cannot load the AWS settings: {}", get_root_cause(&error)))
                .with_advice("Check the AWS_* environment variables.")
        })?;
        Ok(Self { region: region.to_owned(), credentials: store.credentials().clone() })
    }

    /// The headers that sign one request. Temporary credentials are renewed as they expire.
    pub async fn sign_request(&self, method: &str, url: &Url, body: Bytes) -> Result<HeaderMap> {
        let credential = self.credentials.get_credential().await.map_err(|error| {
            Error::failed(format!("cannot get AWS credentials for the index: {}", get_root_cause(&error))).with_advice("Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or assign a role to the pod or instance.")
        })?;
        let build_error = || {
            Error::job(KEY, "cannot sign a request to the index")
                .with_advice("Check the AWS credentials for invalid characters, such as a line break.")
        };
        let mut request = HttpRequest::new(body.into());
        *request.method_mut() = method.parse().map_err(|_| build_error())?;
        *request.uri_mut() = url.as_str().parse().map_err(|_| build_error())?;
        let authorizer = AwsAuthorizer::new(&credential, "es", &self.region);
        authorizer.try_authorize(&mut request, None).map_err(|_| build_error())?;
        Ok(request.into_parts().0.headers)
    }
}
