//! Writes to the API server. Each has a timeout, so that a request that hangs delays no other write for long.

use std::{fmt::Debug, time::Duration};

use anyhow::{Context as _, Result};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream};
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::time::timeout;
use tracing::warn;

use super::context::Context;
use crate::{api::decode::Decoded, kubernetes::FIELD_MANAGER};

/// Twice the default timeout of an admission webhook, for which a write may have to wait.
const WRITE_TIMEOUT: Duration = Duration::from_secs(20);
/// Leaves time for the status write within the timeout of a reconcile.
const BATCH_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CONCURRENT_WRITES: usize = 4;

impl Context {
    /// Replaces the status, unless the object has changed since it was read. Returns whether it was written.
    pub(super) async fn write_status<K>(&self, object: &K, status: &impl Serialize) -> Result<bool>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + DeserializeOwned,
    {
        self.priority_gate.wait_until_idle().await;
        let _permit = self.status_write_permits.acquire().await?;
        let patch = json!({
            "apiVersion": K::api_version(&()),
            "kind": K::kind(&()),
            "metadata": {"resourceVersion": object.resource_version()},
            "status": status,
        });
        let (api, parameters) =
            (self.get_api::<Decoded<K>>(object), PatchParams::apply(FIELD_MANAGER).force());
        send_write(api.patch_status(&object.name_any(), &parameters, &Patch::Apply(patch))).await
    }

    /// Creates `object` in the namespace of `owner`. Returns false if it exists already.
    pub(super) async fn create_object<K>(&self, owner: &impl Resource, object: &K) -> Result<bool>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + Debug
            + DeserializeOwned
            + Serialize,
    {
        send_write(self.get_api::<K>(owner).create(&PostParams::default(), object)).await
    }

    /// Deletes `object` by uid, and not a later object of the same name. Returns whether it existed.
    pub(super) async fn delete_object<K>(&self, object: &K) -> Result<bool>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let preconditions = Preconditions { uid: object.uid(), resource_version: None };
        let parameters = DeleteParams::background().preconditions(preconditions);
        send_write(self.get_api::<K>(object).delete(&object.name_any(), &parameters)).await
    }
}

/// Returns whether the write was applied, as `ignore_conflict_or_not_found` does.
pub async fn send_write<T>(request: impl Future<Output = kube::Result<T>>) -> Result<bool> {
    match run_with_timeout(WRITE_TIMEOUT, request).await? {
        // Only the body of a successful response is deserialized, and no caller reads it.
        Err(kube::Error::SerdeError(_)) => Ok(true),
        result => ignore_conflict_or_not_found(result),
    }
}

/// Returns whether the write was applied. Status 404 or 409 only means that the cache was stale, and the next
/// reconcile reads the current object.
pub fn ignore_conflict_or_not_found<T>(result: kube::Result<T>) -> Result<bool> {
    match result {
        Ok(_) => Ok(true),
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Runs all `writes` to completion, even if some fail. Returns the first error, and logs the others.
pub fn send_writes<'a, T: Send + 'a>(
    writes: impl IntoIterator<Item = impl Future<Output = Result<T>> + Send + 'a>,
) -> BoxFuture<'a, Result<()>> {
    let writes: Vec<_> = writes.into_iter().collect();
    let results = stream::iter(writes).buffer_unordered(MAX_CONCURRENT_WRITES).collect::<Vec<_>>();
    run_with_timeout(BATCH_TIMEOUT, results)
        .map(|results| {
            let mut errors = results?.into_iter().filter_map(Result::err);
            let first_error = errors.next();
            errors.for_each(|error| warn!(error = format!("{error:#}"), "cannot write to the API server"));
            first_error.map_or(Ok(()), Err)
        })
        .boxed()
}

pub async fn run_with_timeout<T>(duration: Duration, requests: impl Future<Output = T>) -> Result<T> {
    let output = timeout(duration, requests).await.ok();
    output.with_context(|| format!("the API server did not respond within {} s", duration.as_secs()))
}
