//! Defines the watch of each kind: which cache it updates, and which reconciles its changes trigger.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{self as core, Node, Pod};
use kube::{
    Client, ResourceExt,
    runtime::{
        reflector::{ObjectRef, Store, store::Writer},
        watcher::{Config, Event},
    },
};

use super::{
    cluster::{CachedPod, ClusterCache, ProfileResources, get_profile_reference},
    index::OwnerIndex,
    invalid_objects::InvalidObjects,
    signal_tracker::SignalTracker,
    triggers::TriggerSenders,
    ttl_cache::TtlCache,
    watch_set::{WatchSet, for_each_changed_object},
};
use crate::{
    api::{
        StateRestore, StateSnapshot, StateStoreProfile,
        decode::InvalidObject,
        names::{AGENT_LABELS, ARCHIVE_JOB_LABEL, PLACEHOLDER_FOR_LABEL, PROFILE_LABEL, STANDBY_FOR_LABEL},
    },
    kubernetes::signals::SignalTable,
};

/// How long a cluster-wide aggregate is reused before it is recomputed.
const AGGREGATE_TTL: Duration = Duration::from_secs(2);
const SCHEDULED_POD_FIELDS: &str = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";
/// Kubernetes stores the events of nodes here. In other namespaces, any tenant could create such an event.
const NODE_EVENT_NAMESPACE: &str = "default";

/// Returns an empty cache and the future that fills it. The future must be polled, and does not complete.
pub fn watch_cluster(
    client: &Client,
    operator_namespace: &str,
    signal_table: SignalTable,
    triggers: &TriggerSenders,
) -> (ClusterCache, impl Future<Output = ()> + use<>) {
    let mut watches = WatchSet::new(client.clone());
    let (profiles, invalid_profiles) = watch_profiles(&mut watches, triggers.clone());
    let (restores, invalid_restores) = watch_restores(&mut watches, triggers.clone());
    let (snapshots, invalid_snapshots) = watch_snapshots(&mut watches, triggers.clone());
    let pods = watch_profile_pods(&mut watches, restores.clone(), triggers.clone());
    let signal_trigger =
        SignalTrigger { pods: pods.clone(), restores: restores.store.clone(), triggers: triggers.clone() };
    let (nodes, signals) = watch_nodes(&mut watches, signal_table, signal_trigger.clone());
    let cache = ClusterCache {
        node_events: watch_node_events(&mut watches, signals.clone(), signal_trigger),
        followers: watches.add_compressed_index(STANDBY_FOR_LABEL),
        placeholder_jobs: watches.add_compressed_index(PLACEHOLDER_FOR_LABEL),
        placeholder_pods: watches.add_compressed_index(PLACEHOLDER_FOR_LABEL),
        archive_jobs: watches.add_compressed_index(ARCHIVE_JOB_LABEL),
        archive_pods: watches.add_compressed_index(ARCHIVE_JOB_LABEL),
        agents: watches.add_store(
            watches.get_namespaced_api(operator_namespace),
            Config::default().labels(AGENT_LABELS),
        ),
        scheduled_pods: watches
            .add_store(watches.get_cluster_api(), Config::default().fields(SCHEDULED_POD_FIELDS)),
        quotas: watches.add_store(watches.get_cluster_api(), Config::default()),
        limit_ranges: watches.add_store(watches.get_cluster_api(), Config::default()),
        invalid: InvalidObjects {
            profiles: invalid_profiles,
            restores: invalid_restores,
            snapshots: invalid_snapshots,
        },
        node_usage: TtlCache::new(AGGREGATE_TTL),
        snapshots_in_use: TtlCache::new(AGGREGATE_TTL),
        profiles,
        restores,
        snapshots,
        pods,
        nodes,
        signals,
    };
    (cache, watches.into_future())
}

/// Only a new spec triggers a reconcile, so that the operator's status write does not trigger the next one.
fn watch_profiles(
    watches: &mut WatchSet,
    triggers: TriggerSenders,
) -> (Store<StateStoreProfile>, OwnerIndex<InvalidObject>) {
    let mut writer = Writer::default();
    let profiles = writer.as_reader();
    let invalid_profiles = watches.add_custom_resource(profiles.clone(), move |event| {
        let store = writer.as_reader();
        let is_unchanged = matches!(&event, Event::Apply(profile) if is_generation_cached(profile, &store));
        writer.apply_watcher_event(&event);
        if !is_unchanged {
            for_each_changed_object(event, &store, |profile| {
                triggers.profiles.send(ObjectRef::from_obj(profile))
            });
        }
    });
    (profiles, invalid_profiles)
}

fn is_generation_cached(profile: &StateStoreProfile, store: &Store<StateStoreProfile>) -> bool {
    store.get(&ObjectRef::from_obj(profile)).is_some_and(|cached| {
        cached.uid() == profile.uid() && cached.metadata.generation == profile.metadata.generation
    })
}

/// A change triggers the restore and its profile.
fn watch_restores(
    watches: &mut WatchSet,
    triggers: TriggerSenders,
) -> (ProfileResources<StateRestore>, OwnerIndex<InvalidObject>) {
    let on_change = move |restore: &StateRestore| {
        let namespace = restore.namespace().unwrap_or_default();
        triggers.restores.send(ObjectRef::from_obj(restore));
        triggers.profiles.send(ObjectRef::new(&restore.spec.profile).within(&namespace));
    };
    watches.add_profile_resource(|restore: &StateRestore| &restore.spec.profile, on_change)
}

fn watch_snapshots(
    watches: &mut WatchSet,
    triggers: TriggerSenders,
) -> (ProfileResources<StateSnapshot>, OwnerIndex<InvalidObject>) {
    let on_change = move |snapshot: &StateSnapshot| triggers.snapshots.send(ObjectRef::from_obj(snapshot));
    watches.add_profile_resource(|snapshot: &StateSnapshot| &snapshot.spec.profile, on_change)
}

/// A change triggers the pod handler, the pod's profile, and the unfinished restores of that profile.
fn watch_profile_pods(
    watches: &mut WatchSet,
    restores: ProfileResources<StateRestore>,
    triggers: TriggerSenders,
) -> OwnerIndex<CachedPod> {
    let (pods, mut update_index) = OwnerIndex::new(|pod: &Pod| {
        Some((pod.labels().get(PROFILE_LABEL)?.clone(), CachedPod::from_pod(pod)?))
    });
    watches.add_watch(watches.get_cluster_api(), Config::default().labels(PROFILE_LABEL), move |event| {
        update_index(&event);
        // A relist triggers nothing. The periodic reconcile of each profile and the scan of the pods find its changes.
        let (Event::Apply(pod) | Event::Delete(pod)) = event else { return };
        let Some(profile) = get_profile_reference(&pod) else { return };
        let profile_restores = restores.list_by_profile(&pod.namespace().unwrap_or_default(), &profile.name);
        for restore in profile_restores.iter().filter(|restore| !restore.phase().is_final()) {
            triggers.restores.send(ObjectRef::from_obj(restore));
        }
        triggers.profiles.send(profile);
        triggers.pods.send(Arc::new(pod));
    });
    pods
}

fn watch_nodes(
    watches: &mut WatchSet,
    signal_table: SignalTable,
    signal_trigger: SignalTrigger,
) -> (Store<Node>, Arc<SignalTracker>) {
    let writer = Writer::default();
    let signals = Arc::new(SignalTracker::new(signal_table, writer.as_reader()));
    let tracker = signals.clone();
    let nodes = watches.add_reflector(watches.get_cluster_api(), Config::default(), writer, move |node| {
        if tracker.record_node(node) {
            signal_trigger.trigger_node(&node.name_any());
        }
    });
    (nodes, signals)
}

fn watch_node_events(
    watches: &mut WatchSet,
    signals: Arc<SignalTracker>,
    signal_trigger: SignalTrigger,
) -> Store<core::Event> {
    let api = watches.get_namespaced_api(NODE_EVENT_NAMESPACE);
    let config = Config::default().fields("involvedObject.kind=Node");
    watches.add_reflector(api, config, Writer::default(), move |event| {
        if let Some(node_name) = signals.record_event(event) {
            signal_trigger.trigger_node(&node_name);
        }
    })
}

/// Triggers the pods and the unfinished restores of a node that has a signal.
#[derive(Clone)]
struct SignalTrigger {
    pods: OwnerIndex<CachedPod>,
    restores: Store<StateRestore>,
    triggers: TriggerSenders,
}

impl SignalTrigger {
    fn trigger_node(&self, node_name: &str) {
        let decompress_if_on_node = |cached: &CachedPod| {
            (cached.node_name.as_deref() == Some(node_name)).then(|| cached.pod.decompress())?
        };
        for pod in self.pods.list_all(decompress_if_on_node) {
            self.triggers.pods.send(pod);
        }
        for restore in self.restores.state() {
            if !restore.phase().is_final() && restore.spec.incident.node == node_name {
                self.triggers.restores.send(ObjectRef::from_obj(&restore));
            }
        }
    }
}
