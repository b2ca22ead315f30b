//! Handles each change of a labelled pod immediately, without waiting for the reconcile of its profile.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, channel::mpsc::UnboundedReceiver, stream::FuturesUnordered};
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, core::PartialObjectMetaExt, runtime::reflector::ObjectRef};
use tracing::warn;

use super::{cache::cluster::get_profile_reference, context::Context, controller::catch_panic, recovery};
use crate::{
    api::{EventReason, MemoryPlan, names::PROFILE_LABEL},
    webhook::format_missing_profile_error,
};

/// A scan of all pods retries failed writes, and detects deleted nodes.
const SCAN_INTERVAL: Duration = Duration::from_secs(5);
const MAX_CONCURRENT_PROFILES: usize = 32;
const MAX_BATCH_SIZE: usize = 1024;

pub async fn handle_pod_events(changed_pods: UnboundedReceiver<Arc<Pod>>, context: &Context) {
    tokio::join!(report_orphans_forever(context), dispatch_pods_forever(changed_pods, context));
}

/// Each profile has its own queue, so that a write that hangs delays no recovery of another profile.
async fn dispatch_pods_forever(changed_pods: UnboundedReceiver<Arc<Pod>>, context: &Context) {
    let mut batches = changed_pods.ready_chunks(MAX_BATCH_SIZE);
    let mut scan_timer = tokio::time::interval(SCAN_INTERVAL);
    let (mut queues, mut busy_profiles) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
    let mut handlers = FuturesUnordered::new();
    loop {
        let pods = tokio::select! {
            Some(pods) = batches.next() => pods,
            _ = scan_timer.tick() => {
                let mut pods = context.cache.list_at_risk_pods();
                // The queue of a busy profile would otherwise grow with every scan.
                pods.retain(|pod| !busy_profiles.contains(&get_profile_reference(pod)));
                pods
            }
            Some(profile) = handlers.next() => {
                busy_profiles.remove(&profile);
                Vec::new()
            }
        };
        pods.into_iter().for_each(|pod| queues.entry(get_profile_reference(&pod)).or_default().push(pod));
        let free_slot_count = MAX_CONCURRENT_PROFILES - handlers.len();
        let ready_queues = queues.extract_if(|profile, _| !busy_profiles.contains(profile));
        for (profile, pods) in ready_queues.take(free_slot_count).collect::<Vec<_>>() {
            busy_profiles.insert(profile.clone());
            let guard = context.priority_gate.acquire_guard();
            handlers.push(async move {
                handle_pods(&pods, context).await;
                drop(guard);
                profile
            });
        }
    }
}

/// Handles `pods` sequentially. Otherwise each of a job's workers on one node would open its own recovery.
async fn handle_pods(pods: &[Arc<Pod>], context: &Context) {
    for pod in pods {
        if let Err(error) = catch_panic(recovery::open_recovery(pod, context)).await {
            warn!(pod = pod.name_any(), error = format!("{error:#}"), "cannot open a recovery");
        }
    }
    for pod in pods {
        if let Err(error) = catch_panic(report_oom_kill(pod, context).map(Ok)).await {
            warn!(pod = pod.name_any(), %error, "cannot check the pod for an OOM kill");
        }
    }
}

/// Publishes an event if `pod` has an OOM kill that was not recorded before.
async fn report_oom_kill(pod: &Arc<Pod>, context: &Context) {
    let profile = get_profile_reference(pod).and_then(|reference| context.cache.profiles.get(&reference));
    let Some(profile) = profile.filter(|profile| context.oom_kills.record_kill(profile, pod)) else { return };
    let memory_summary = MemoryPlan::from_pod(pod).map_or("the pod had no memory plan".to_owned(), |plan| {
        format!("its memory plan was {} = {}", plan.total().format_rounded(), plan.format_parts().join(" + "))
    });
    let message = format!("{} was OOM-killed; {memory_summary}", pod.name_any());
    context.events.publish_warning(&*profile, EventReason::OomKilled, &message).await;
}

/// Publishes one event for each orphan, which is a pod whose label names a profile that does not exist.
async fn report_orphans_forever(context: &Context) {
    let is_profile_missing = |namespace: &str, profile: &str| {
        context.cache.profiles.get(&ObjectRef::new(profile).within(namespace)).is_none()
    };
    let (mut orphan_uids, mut reported_uids) = (HashSet::new(), HashSet::new());
    loop {
        let orphans = context.cache.pods.list_matching_owners(is_profile_missing, |cached| {
            Some(cached.pod.decompress()?.metadata.clone().into_response_partial::<Pod>())
        });
        let previous_uids =
            std::mem::replace(&mut orphan_uids, orphans.iter().map(ResourceExt::uid).collect());
        for pod in orphans {
            // A pod is reported on its second scan, because the watch of profiles may lag behind that of pods.
            if previous_uids.contains(&pod.uid()) && reported_uids.insert(pod.uid()) {
                let namespace = pod.namespace().unwrap_or_default();
                let message = format_missing_profile_error(&namespace, &pod.labels()[PROFILE_LABEL]);
                context.events.publish_warning(&pod, EventReason::ProfileNotFound, &message).await;
            }
        }
        reported_uids.retain(|uid| orphan_uids.contains(uid));
        tokio::time::sleep(SCAN_INTERVAL).await;
    }
}
