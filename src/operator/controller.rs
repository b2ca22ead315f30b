//! Runs one reconciler with a concurrency limit, a timeout and retries.

use std::{fmt::Debug, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use futures::{FutureExt, StreamExt, channel::mpsc::UnboundedReceiver, stream};
use kube::{
    Resource,
    runtime::{
        Controller,
        controller::{self, Action},
        reflector::{ObjectRef, Store},
    },
};
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tracing::{debug, warn};

use super::context::Context;

/// The client has no timeout, so a reconcile that hangs would otherwise block its object permanently.
pub const RECONCILE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct ControllerLimits {
    pub max_concurrent_reconciles: u16,
    /// The delay before a failed reconcile is repeated.
    pub retry_delay: Duration,
}

/// `Controller` requires `std::error::Error`, which `anyhow::Error` does not implement.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct ReconcileError(anyhow::Error);

/// Calls `reconcile` for every object in `store`, and then for each object that `triggers` yields.
pub async fn run_controller<K, F>(
    store: &Store<K>,
    triggers: UnboundedReceiver<ObjectRef<K>>,
    reconcile: fn(Arc<K>, Arc<Context>) -> F,
    limits: ControllerLimits,
    context: &Arc<Context>,
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    F: Future<Output = Result<Action>> + Send + 'static,
{
    let reconcile_with_timeout = move |object, context| async move {
        let result = timeout(RECONCILE_TIMEOUT, catch_panic(reconcile(object, context))).await;
        result.map_err(anyhow::Error::from).flatten().map_err(ReconcileError)
    };
    let initial_objects: Vec<_> = store.state().iter().map(|object| ObjectRef::from_obj(&**object)).collect();
    Controller::for_stream(stream::pending(), store.clone())
        .with_config(controller::Config::default().concurrency(limits.max_concurrent_reconciles))
        .reconcile_on(stream::iter(initial_objects).chain(triggers))
        .run(reconcile_with_timeout, move |_, _, _| Action::requeue(limits.retry_delay), context.clone())
        .for_each(async |result| match result {
            Err(controller::Error::ReconcilerFailed(error, object)) => {
                context.metrics.reconcile_failures.inc();
                warn!(%object, %error, "cannot reconcile")
            }
            Err(error) => debug!(%error, "skipped a reconcile"),
            Ok(_) => {}
        })
        .await;
}

/// Converts a panic into an error, so that one object cannot crash the process. The panic hook logs the message.
pub async fn catch_panic<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(future).catch_unwind().await.unwrap_or_else(|_| Err(anyhow!("the reconciler panicked")))
}
