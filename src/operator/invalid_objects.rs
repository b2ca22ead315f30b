//! Reports custom resources that cannot be deserialized. No reconciler receives them.

use std::{collections::HashSet, fmt::Debug, time::Duration};

use anyhow::Result;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Resource,
    api::{Patch, PatchParams},
    core::PartialObjectMetaExt,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tracing::warn;

use super::{
    cache::index::OwnerIndex,
    context::{Context, MAX_CONCURRENT_STATUS_WRITES},
    writes::send_write,
};
use crate::api::{
    ConditionType, EventReason, StateRestore, StateSnapshot, StateStoreProfile,
    condition::ConditionUpdate,
    decode::{Decoded, InvalidObject},
};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub async fn report_forever(context: &Context) {
    let objects = &context.cache.invalid;
    tokio::join!(
        report_kind::<StateStoreProfile>(&objects.profiles, context),
        report_kind::<StateRestore>(&objects.restores, context),
        report_kind::<StateSnapshot>(&objects.snapshots, context),
    );
}

async fn report_kind<K>(objects: &OwnerIndex<InvalidObject>, context: &Context)
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let get_key = |object: &InvalidObject| (object.metadata.uid.clone(), object.metadata.generation);
    let mut reported_keys = HashSet::new();
    loop {
        let current_keys: HashSet<_> = objects.list_all(|object| Some(get_key(object))).into_iter().collect();
        reported_keys.retain(|key| current_keys.contains(key));
        let unreported =
            objects.list_all(|object| (!reported_keys.contains(&get_key(object))).then(|| object.clone()));
        let reports = stream::iter(unreported).map(async |object| {
            let result = report_object::<K>(&object, context).await;
            let result = result.inspect_err(|error| warn!(%object, %error, "cannot write the status"));
            result.unwrap_or(false).then(|| get_key(&object))
        });
        let keys: Vec<_> = reports.buffer_unordered(MAX_CONCURRENT_STATUS_WRITES).collect().await;
        reported_keys.extend(keys.into_iter().flatten());
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Returns false if `object` has changed since it was read.
async fn report_object<K>(object: &InvalidObject, context: &Context) -> Result<bool>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let reference = object.metadata.clone().into_response_partial::<K>();
    // The event comes first, because a validation rule that reads the invalid field rejects status writes too.
    context.events.publish_warning(&reference, EventReason::Invalid, &object.cause).await;
    let Some(status) = build_status_patch(object, Timestamp::now()) else { return Ok(true) };
    let metadata = json!({"resourceVersion": object.metadata.resource_version});
    let patch = Patch::Merge(json!({"metadata": metadata, "status": status}));
    let (api, name) = (context.get_api::<Decoded<K>>(&reference), object.metadata.name.as_deref());
    let parameters = PatchParams::default();
    let result = send_write(api.patch_status(name.unwrap_or_default(), &parameters, &patch)).await;
    let is_rejected = |error: &anyhow::Error| match error.downcast_ref() {
        Some(kube::Error::Api(status)) => status.code == 422,
        _ => false,
    };
    match result {
        Err(error) if is_rejected(&error) => {
            warn!(%object, %error, "the API server rejected the status of an invalid object, so it is not retried");
            Ok(true)
        }
        result => result,
    }
}

/// Returns `None` for a restore or a snapshot that has ended, because its status remains correct.
fn build_status_patch(object: &InvalidObject, now: Timestamp) -> Option<Value> {
    let generation = object.metadata.generation;
    let build_conditions = |condition_type| {
        [ConditionUpdate::new_false(condition_type, EventReason::Invalid, &object.cause).into_condition(
            &[],
            generation,
            now,
        )]
    };
    match (object.kind.as_str(), object.status["phase"].as_str()) {
        ("StateRestore", Some("Completed" | "Cancelled" | "Failed")) => None,
        // The spec of a restore is immutable, so it cannot be corrected.
        ("StateRestore", _) => Some(
            json!({"observedGeneration": generation, "phase": "Failed", "conditions": build_conditions(ConditionType::Restored)}),
        ),
        // The phase stays, because retention deletes the data of a snapshot that is `Failed`.
        ("StateSnapshot", None | Some("Pending" | "Running")) => {
            Some(json!({"conditions": build_conditions(ConditionType::Ready)}))
        }
        ("StateSnapshot", _) => None,
        _ => Some(
            json!({"observedGeneration": generation, "conditions": build_conditions(ConditionType::Ready)}),
        ),
    }
}
