//! Builds a client for each store, with credentials from environment variables.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use hdfs_native_object_store::HdfsObjectStoreBuilder;
use object_store::{
    BackoffConfig,
    ClientConfigKey::AllowHttp,
    ObjectStore, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as S3},
    azure::{AzureConfigKey as Azure, MicrosoftAzureBuilder},
    gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as Gcs},
    local::LocalFileSystem,
    multipart::MultipartStore,
};
use parking_lot::Mutex;

use super::{list_validation::ValidatingConnector, location::Location};
use crate::api::location::StoreKind;

/// If this variable is `true`, a client may request credentials from the instance metadata service.
pub const INSTANCE_CREDENTIALS_VARIABLE: &str = "STATESTORE_INSTANCE_CREDENTIALS";

#[derive(Clone)]
pub(super) struct Client {
    pub objects: Arc<dyn ObjectStore>,
    /// Set for stores that retain the parts of an unfinished multipart upload until it is aborted.
    pub uploads: Option<Arc<dyn MultipartStore>>,
    /// Set if a presigned request is equivalent to the one that `object_store` would send.
    pub signer: Option<AmazonS3>,
}

impl Client {
    fn new(objects: impl ObjectStore) -> Self {
        Self { objects: Arc::new(objects), uploads: None, signer: None }
    }
}

/// One client per bucket. A checkpoint may refer to files in other buckets.
#[derive(Default)]
pub struct Stores(Mutex<HashMap<(StoreKind, String), Client>>);

impl Stores {
    pub fn get_object_store(&self, location: &Location) -> Result<Arc<dyn ObjectStore>> {
        Ok(self.get_client(location)?.objects)
    }

    pub(super) fn get_client(&self, location: &Location) -> Result<Client> {
        let (mut clients, store_key) = (self.0.lock(), location.get_store_key());
        if let Some(client) = clients.get(&store_key) {
            return Ok(client.clone());
        }
        let client = match &store_key {
            (StoreKind::Local, _) => Client::new(LocalFileSystem::new().with_fsync(true)),
            (StoreKind::S3, bucket) => build_s3_client(bucket)?,
            (StoreKind::Gcs, bucket) => build_gcs_client(bucket)?,
            (StoreKind::Azure, authority) => build_azure_client(authority)?,
            (StoreKind::Hdfs, name_node) => {
                Client::new(HdfsObjectStoreBuilder::new().with_url(format!("hdfs://{name_node}")).build()?)
            }
        };
        clients.insert(store_key, client.clone());
        Ok(client)
    }
}

/// The limits are low because callers retry too, and can report the error between their attempts.
fn build_retry_config() -> RetryConfig {
    // Each delay is drawn between 100 ms and `base` times the last one. With the default of 2 it barely grows.
    let backoff = BackoffConfig { base: 3.0, ..BackoffConfig::default() };
    RetryConfig { max_retries: 5, retry_timeout: Duration::from_secs(20), backoff }
}

/// Without credentials, `object_store` would query the instance metadata service and use the node's identity.
fn require_credentials(has_credentials: bool, store: &str, variables: &str) -> Result<()> {
    ensure!(
        has_credentials || std::env::var(INSTANCE_CREDENTIALS_VARIABLE).as_deref() == Ok("true"),
        "no {store} credentials: set {variables} (in a profile, checkpoints.secretName), \
         or {INSTANCE_CREDENTIALS_VARIABLE}=true (checkpoints.instanceCredentials) to use the instance's role"
    );
    Ok(())
}

/// Returns the value of the `AllowHttp` option for `endpoint`.
fn format_allow_http(endpoint: Option<&str>) -> String {
    endpoint.is_some_and(|url| url.starts_with("http://")).to_string()
}

fn build_s3_client(bucket: &str) -> Result<Client> {
    let builder =
        AmazonS3Builder::from_env().with_bucket_name(bucket).with_http_connector(ValidatingConnector);
    let get_value = |key| builder.get_config_value(&key);
    let has_keys = |keys: &[S3]| keys.iter().all(|key| get_value(*key).is_some());
    let is_anonymous = get_value(S3::SkipSignature).as_deref() == Some("true");
    let has_credentials = has_keys(&[S3::AccessKeyId])
        || has_keys(&[S3::WebIdentityTokenFile, S3::RoleArn])
        || has_keys(&[S3::ContainerCredentialsRelativeUri])
        || has_keys(&[S3::ContainerCredentialsFullUri, S3::ContainerAuthorizationTokenFile]);
    require_credentials(
        has_credentials || is_anonymous,
        "S3",
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    )?;
    let can_sign =
        !is_anonymous && !has_keys(&[S3::Checksum]) && !has_keys(&["aws_server_side_encryption".parse()?]);
    let allow_http = format_allow_http(get_value(S3::S3Endpoint).or(get_value(S3::Endpoint)).as_deref());
    let store =
        builder.with_config(S3::Client(AllowHttp), allow_http).with_retry(build_retry_config()).build()?;
    let signer = can_sign.then(|| store.clone());
    Ok(Client { uploads: Some(Arc::new(store.clone())), signer, ..Client::new(store) })
}

fn build_gcs_client(bucket: &str) -> Result<Client> {
    let builder = GoogleCloudStorageBuilder::from_env()
        .with_bucket_name(bucket)
        .with_http_connector(ValidatingConnector);
    let keys = [Gcs::ServiceAccountKey, Gcs::ServiceAccount, Gcs::ApplicationCredentials, Gcs::BearerToken];
    let has_credentials = keys.iter().any(|key| builder.get_config_value(key).is_some());
    require_credentials(has_credentials, "GCS", "GOOGLE_SERVICE_ACCOUNT_KEY")?;
    // The error from `object_store` is discarded, because it may quote the key.
    let store = builder
        .with_retry(build_retry_config())
        .build()
        .ok()
        .context("the GOOGLE_* variables contain no valid key")?;
    Ok(Client { uploads: Some(Arc::new(store.clone())), ..Client::new(store) })
}

fn build_azure_client(authority: &str) -> Result<Client> {
    let (container, host) = authority.split_once('@').unwrap_or_default();
    let account = host.split('.').next().unwrap_or_default();
    let builder = MicrosoftAzureBuilder::from_env().with_container_name(container).with_account(account);
    let has_key = |key| builder.get_config_value(&key).is_some();
    let has_identity = has_key(Azure::ClientSecret) || has_key(Azure::FederatedTokenFile);
    let has_credentials = [Azure::AccessKey, Azure::SasKey, Azure::Token].into_iter().any(has_key)
        || has_identity && has_key(Azure::ClientId) && has_key(Azure::AuthorityId);
    require_credentials(has_credentials, "Azure", "AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY")?;
    // Checkpoint metadata can name any host, and credentials must be sent only to Azure or the configured endpoint.
    let is_azure_host = ["core.windows.net", "core.usgovcloudapi.net", "core.chinacloudapi.cn"]
        .iter()
        .any(|cloud| host == format!("{account}.blob.{cloud}"));
    let endpoint =
        builder.get_config_value(&Azure::Endpoint).or(is_azure_host.then(|| format!("https://{host}")));
    let endpoint = endpoint.with_context(|| {
        format!("{host} is not an Azure storage host; set AZURE_STORAGE_ENDPOINT (checkpoints.endpoint)")
    })?;
    let builder = builder.with_config(Azure::Client(AllowHttp), format_allow_http(Some(&endpoint)));
    Ok(Client::new(builder.with_endpoint(endpoint).with_retry(build_retry_config()).build()?))
}
