//! Deletes workers so that the engine replaces them, and publishes an event for each deletion.

use std::sync::Arc;

use anyhow::Result;
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::{DeleteParams, Preconditions},
};

use crate::{
    api::{EventReason, StateStoreProfile},
    kubernetes::pod::PodExt,
    operator::{
        Context,
        writes::{send_write, send_writes},
    },
};

/// Each variant corresponds to one list of workers in `ProfilePlan`.
#[derive(Clone, Copy)]
pub enum DeletionCause {
    MountBlocked,
    MisplacedSpare,
    OverVolumeSize,
    Stranded,
    Oversized,
}

/// Attempts every deletion, and returns the first error.
pub fn delete_workers<'a>(
    profile: &'a StateStoreProfile,
    pods: &'a [Arc<Pod>],
    cause: DeletionCause,
    context: &'a Context,
) -> BoxFuture<'a, Result<()>> {
    send_writes(pods.iter().map(|pod| delete_worker(profile, pod, cause, context)))
}

async fn delete_worker(
    profile: &StateStoreProfile,
    pod: &Pod,
    cause: DeletionCause,
    context: &Context,
) -> Result<()> {
    let was_deleted = match cause {
        DeletionCause::Stranded => {
            delete_unchanged_pod(pod, DeleteParams::background().grace_period(0), context).await?
        }
        DeletionCause::Oversized => delete_unchanged_pod(pod, DeleteParams::background(), context).await?,
        DeletionCause::MountBlocked | DeletionCause::MisplacedSpare | DeletionCause::OverVolumeSize => {
            context.delete_object(pod).await?
        }
    };
    if was_deleted {
        let (reason, note) = describe_deletion(pod, cause);
        match cause {
            DeletionCause::MisplacedSpare => context.events.publish_normal(profile, reason, &note).await,
            _ => context.events.publish_warning(profile, reason, &note).await,
        }
    }
    Ok(())
}

fn describe_deletion(pod: &Pod, cause: DeletionCause) -> (EventReason, String) {
    let (name, node) = (pod.name_any(), pod.node_name().unwrap_or_default());
    match cause {
        DeletionCause::MountBlocked => (
            EventReason::WorkerCannotMount,
            format!("deleted {name}, which cannot mount its volume on its node, to have it replaced"),
        ),
        DeletionCause::MisplacedSpare => (
            EventReason::SpareMisplaced,
            format!("deleted the spare worker {name}, to have it replaced on a standby node"),
        ),
        DeletionCause::OverVolumeSize => (
            EventReason::VolumeOutgrown,
            format!("deleted {name}, which uses more than volume.size and was about to fill its node's disk"),
        ),
        DeletionCause::Stranded => (
            EventReason::WorkerStranded,
            format!("force-deleted {name}, which never started on the dead node {node}, to have it replaced"),
        ),
        DeletionCause::Oversized => (
            EventReason::WorkerDownsized,
            format!(
                "deleted {name}, whose added memory kept a worker from starting, to have it replaced at a smaller size"
            ),
        ),
    }
}

/// Does nothing if the scheduler or a kubelet has written to `pod` since the plan was made.
async fn delete_unchanged_pod(pod: &Pod, parameters: DeleteParams, context: &Context) -> Result<bool> {
    let preconditions = Preconditions { uid: pod.uid(), resource_version: pod.resource_version() };
    send_write(context.get_api::<Pod>(pod).delete(&pod.name_any(), &parameters.preconditions(preconditions)))
        .await
}
