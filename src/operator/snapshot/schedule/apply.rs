//! Sends the writes of the snapshot scheduler.

use anyhow::Result;
use futures::{FutureExt, future::join_all};
use jiff::Timestamp;

use super::plan::SnapshotPlan;
use crate::{
    api::{
        ConditionType, SnapshotPhase, SnapshotReason, SnapshotStatus, StateSnapshot, StateStoreProfile,
        condition::ConditionUpdate,
    },
    operator::{context::Context, writes::send_writes},
};

/// Attempts every write in `plan`, even if one fails. Returns the first error.
pub async fn apply_snapshot_plan(
    profile: &StateStoreProfile,
    plan: &SnapshotPlan,
    context: &Context,
) -> Result<()> {
    // A prune Job receives only ids that are `Expired` in the cache, so no snapshot is `Ready` and partly deleted.
    // After an expiry the next reconcile plans a different Job, so the Job in this plan is not created.
    let expire_or_prune = async {
        let expiry_result =
            send_writes(plan.snapshots_to_expire.iter().map(|snapshot| expire_snapshot(snapshot, context)))
                .await;
        let jobs = plan
            .prune_jobs_to_create
            .iter()
            .filter(|_| plan.snapshots_to_expire.is_empty() || expiry_result.is_err());
        let creation_result = send_writes(jobs.map(|job| context.create_object(profile, job))).await;
        expiry_result.and(creation_result)
    };
    let batches = [
        send_writes(plan.snapshots_to_create.iter().map(|snapshot| context.create_object(profile, snapshot))),
        expire_or_prune.boxed(),
        send_writes(plan.snapshots_to_delete.iter().map(|snapshot| context.delete_object(snapshot))),
        send_writes(plan.prune_jobs_to_delete.iter().map(|job| context.delete_object(&**job))),
    ];
    join_all(batches).await.into_iter().collect()
}

async fn expire_snapshot(snapshot: &StateSnapshot, context: &Context) -> Result<bool> {
    let condition = ConditionUpdate::new_false(
        ConditionType::Ready,
        SnapshotReason::Expired,
        "retention deletes the snapshot once nothing uses it",
    );
    let conditions = vec![condition.into_condition(&[], None, Timestamp::now())];
    let status = snapshot.status.clone().unwrap_or_default();
    context
        .write_status(snapshot, &SnapshotStatus { phase: SnapshotPhase::Expired, conditions, ..status })
        .await
}
