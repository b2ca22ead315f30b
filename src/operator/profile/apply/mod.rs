//! Applies a `ProfilePlan`: writes to the API server, and sends routes and commands.

mod messages;
mod routes;
mod templates;
mod workers;

use std::{sync::Arc, time::Duration};

use anyhow::{Error, Result};
use futures::future::join_all;
use k8s_openapi::api::{batch::v1::Job, core::v1::Node};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tracing::warn;

use self::workers::DeletionCause;
use super::{observation::ProfileObservation, plan::ProfilePlan};
use crate::{
    api::{
        ByteSize, EventReason, StateStoreProfile,
        decode::Decoded,
        names::{DISK_RESOURCE, JOB_LABEL, NODE_ID_LABEL, compute_short_hash},
    },
    jobs::follower_job,
    operator::{
        Context, snapshot,
        writes::{run_with_timeout, send_write, send_writes},
    },
};

const PUBLISH_TIMEOUT: Duration = Duration::from_secs(20);

pub struct ApplyOutcome {
    pub are_templates_published: bool,
    /// The first failed write. The others are logged.
    pub error: Option<Error>,
}

/// Attempts every action in `plan` concurrently, so that a quota on one kind of object delays no other write.
pub async fn apply_plan(
    profile: &Arc<StateStoreProfile>,
    observed: &ProfileObservation,
    plan: &ProfilePlan,
    context: &Arc<Context>,
) -> ApplyOutcome {
    messages::spawn_follower_commands(profile, plan, context);
    messages::spawn_checkpoint_requests(profile, observed, plan, context);
    let (templates_result, write_results, snapshots_result, ()) = tokio::join!(
        run_with_timeout(PUBLISH_TIMEOUT, templates::publish_templates(profile, context)),
        write_objects(profile, plan, context),
        snapshot::apply_snapshot_plan(profile, &plan.snapshots, context),
        routes::send_routes(profile, &plan.route_updates, context),
    );
    let templates_result = templates_result.flatten();
    let are_templates_published = templates_result.is_ok();
    let results = write_results.into_iter().chain([templates_result, snapshots_result]);
    let mut errors = results.filter_map(Result::err);
    let first_error = errors.next();
    errors.for_each(|error| log_write_error(profile, &error));
    ApplyOutcome { are_templates_published, error: first_error }
}

/// Logs an `error` that the reconcile cannot return, because it returns another one.
pub fn log_write_error(profile: &StateStoreProfile, error: &Error) {
    let (namespace, profile) = (profile.namespace(), profile.name_any());
    warn!(namespace, profile, error = format!("{error:#}"), "cannot apply part of the profile's plan");
}

/// Returns one result for each kind of write. No write depends on another.
async fn write_objects(
    profile: &StateStoreProfile,
    plan: &ProfilePlan,
    context: &Context,
) -> Vec<Result<()>> {
    let delete_workers = |pods, cause| workers::delete_workers(profile, pods, cause, context);
    join_all([
        send_writes(plan.jobs_to_create.iter().map(|job| create_job(profile, job, context))),
        send_writes(
            plan.followers_to_update.iter().map(|follower| update_follower(profile, follower, context)),
        ),
        send_writes(plan.jobs_to_delete.iter().map(|job| context.delete_object(&**job))),
        delete_workers(&plan.mount_blocked_workers, DeletionCause::MountBlocked),
        delete_workers(&plan.misplaced_spares, DeletionCause::MisplacedSpare),
        delete_workers(&plan.workers_over_volume_size, DeletionCause::OverVolumeSize),
        send_writes(plan.disks_to_advertise.iter().map(|(node, size)| advertise_disk(node, *size, context))),
        send_writes(plan.nodes_to_label.iter().map(|node| label_node(node, context))),
        delete_workers(&plan.stranded_workers, DeletionCause::Stranded),
        delete_workers(&plan.oversized_workers, DeletionCause::Oversized),
        send_writes(plan.expired_restores.iter().map(|restore| context.delete_object(&**restore))),
    ])
    .await
}

/// Creates a follower or a placeholder, and publishes an event for a follower.
async fn create_job(profile: &StateStoreProfile, job: &Job, context: &Context) -> Result<()> {
    if context.create_object(profile, job).await?
        && let Some((name, node)) = job.labels().get(JOB_LABEL).zip(follower_job::get_node_name(job))
    {
        let note = format!("prefetching the state of {name} on {node}");
        context.events.publish_normal(profile, EventReason::Prefetching, &note).await;
    }
    Ok(())
}

/// Writes the annotations of `follower`, which hold its assignment. Its pod keeps running.
async fn update_follower(profile: &StateStoreProfile, follower: &Job, context: &Context) -> Result<bool> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": follower.annotations()}}));
    let jobs = context.get_api::<Job>(profile);
    send_write(jobs.patch(&follower.name_any(), &PatchParams::default(), &patch)).await
}

async fn advertise_disk(node: &str, size: ByteSize, context: &Context) -> Result<bool> {
    // The kubelet copies `capacity` to `allocatable`, but only with its next status update.
    let patch = json!({"status": {"capacity": {DISK_RESOURCE: size}, "allocatable": {DISK_RESOURCE: size}}});
    let nodes: Api<Decoded<Node>> = Api::all(context.client.clone());
    send_write(nodes.patch_status(node, &PatchParams::default(), &Patch::Merge(patch))).await
}

/// The status subresource accepts labels, so the operator needs no permission to change a node's spec.
async fn label_node(node: &str, context: &Context) -> Result<bool> {
    let patch = Patch::Merge(json!({"metadata": {"labels": {NODE_ID_LABEL: compute_short_hash(node)}}}));
    let nodes: Api<Node> = Api::all(context.client.clone());
    send_write(nodes.patch_status(node, &PatchParams::default(), &patch)).await
}
