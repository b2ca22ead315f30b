//! The cached objects of the cluster, and the queries on them. `watches` keeps them current.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::Result;
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Event, LimitRange, Node, Pod, ResourceQuota},
};
use kube::{
    Resource, ResourceExt,
    runtime::reflector::{ObjectRef, Store},
};

use super::{
    index::{Compressed, OwnerIndex},
    invalid_objects::InvalidObjects,
    signal_tracker::SignalTracker,
    ttl_cache::TtlCache,
};
use crate::{
    api::{Signal, StateRestore, StateSnapshot, StateStoreProfile, names::PROFILE_LABEL},
    engine::job_pods::JobPods,
    jobs::{archive_job::ArchiveJob, placeholder::Placeholder},
    kubernetes::{
        capacity::Capacity,
        pod::{PodExt, strip_unused_fields},
        resources::{NodeUsage, ScheduledPod},
        signals::find_worker_loss_cause,
    },
};

pub struct ClusterCache {
    pub profiles: Store<StateStoreProfile>,
    pub restores: ProfileResources<StateRestore>,
    pub snapshots: ProfileResources<StateSnapshot>,
    /// The custom resources that cannot be deserialized, and are therefore missing from the three fields above.
    pub invalid: InvalidObjects,
    /// `pods`, `followers` and the placeholders are indexed by profile name.
    pub pods: OwnerIndex<CachedPod>,
    pub followers: OwnerIndex<Compressed<Job>>,
    pub placeholder_jobs: OwnerIndex<Compressed<Job>>,
    pub placeholder_pods: OwnerIndex<Compressed<Pod>>,
    /// `archive_jobs` and `archive_pods` are indexed by the uid of the custom resource that owns the Job.
    pub archive_jobs: OwnerIndex<Compressed<Job>>,
    pub archive_pods: OwnerIndex<Compressed<Pod>>,
    pub nodes: Store<Node>,
    pub agents: Store<Pod>,
    pub scheduled_pods: Store<ScheduledPod>,
    pub limit_ranges: Store<LimitRange>,
    pub quotas: Store<ResourceQuota>,
    pub node_events: Store<Event>,
    pub signals: Arc<SignalTracker>,
    /// Cluster-wide aggregates. Every profile's reconcile reads them, so they are memoized.
    pub(super) node_usage: TtlCache<(), Arc<NodeUsage>>,
    pub(super) snapshots_in_use: TtlCache<(), Arc<BTreeSet<String>>>,
}

/// A compressed pod, with the fields that a scan reads without decompressing it.
pub struct CachedPod {
    pub node_name: Option<Box<str>>,
    pub is_lost: bool,
    pub pod: Compressed<Pod>,
}

impl CachedPod {
    pub fn from_pod(pod: &Pod) -> Option<Self> {
        Some(Self {
            node_name: pod.node_name().map(Box::from),
            is_lost: find_worker_loss_cause(pod).is_some(),
            pod: Compressed::new(&strip_unused_fields(pod.clone()))?,
        })
    }
}

/// The objects of a kind that has `spec.profile`.
#[derive(Clone)]
pub struct ProfileResources<K: Resource<DynamicType = ()> + 'static> {
    pub store: Store<K>,
    pub names_by_profile: OwnerIndex<()>,
}

impl<K: Resource<DynamicType = ()> + Clone> ProfileResources<K> {
    /// Returns the objects of `profile_name`, oldest first.
    pub fn list_by_profile(&self, namespace: &str, profile_name: &str) -> Vec<Arc<K>> {
        let get_object = |name: &str, (): &()| self.store.get(&ObjectRef::new(name).within(namespace));
        sort_oldest_first(self.names_by_profile.list_by_owner(namespace, profile_name, get_object))
    }
}

pub fn get_profile_reference(pod: &Pod) -> Option<ObjectRef<StateStoreProfile>> {
    Some(ObjectRef::new(pod.labels().get(PROFILE_LABEL)?).within(&pod.namespace()?))
}

impl ClusterCache {
    /// Waits until every watch has completed its initial list.
    pub async fn wait_until_ready(&self) -> Result<()> {
        tokio::try_join!(
            self.profiles.wait_until_ready(),
            self.restores.store.wait_until_ready(),
            self.snapshots.store.wait_until_ready(),
            self.nodes.wait_until_ready(),
            self.agents.wait_until_ready(),
            self.scheduled_pods.wait_until_ready(),
            self.limit_ranges.wait_until_ready(),
            self.quotas.wait_until_ready(),
            self.node_events.wait_until_ready(),
        )?;
        tokio::try_join!(
            self.archive_jobs.wait_until_ready(),
            self.archive_pods.wait_until_ready(),
            self.pods.wait_until_ready(),
            self.followers.wait_until_ready(),
            self.placeholder_jobs.wait_until_ready(),
            self.placeholder_pods.wait_until_ready(),
        )?;
        Ok(())
    }

    pub fn get_node_usage(&self) -> Arc<NodeUsage> {
        self.node_usage
            .get_or_insert_with((), || Arc::new(NodeUsage::from_pods(&self.scheduled_pods.state())))
    }

    pub fn list_quotas(&self, namespace: &str) -> Vec<Arc<ResourceQuota>> {
        self.quotas.state_filter(|quota| get_namespace(quota) == namespace)
    }

    /// Returns the constraints on the size of a pod in `namespace`.
    pub fn get_capacity(&self, namespace: &str) -> Capacity {
        Capacity {
            limit_ranges: self.limit_ranges.state_filter(|range| get_namespace(range) == namespace),
            quotas: self.list_quotas(namespace),
            nodes: self.nodes.state(),
            signals: self.signals.list_signals(),
            usage: self.get_node_usage(),
        }
    }

    pub fn find_node_signal(&self, node_name: &str) -> Option<Signal> {
        self.signals.find_signal(node_name)
    }

    /// Returns the pods that have the label of `profile`, oldest first.
    pub fn list_pods(&self, profile: &StateStoreProfile) -> Vec<Arc<Pod>> {
        let (namespace, name) = (get_namespace(profile), profile.name_any());
        sort_oldest_first(self.pods.list_by_owner(namespace, &name, |_, cached| cached.pod.decompress()))
    }

    /// Returns the scheduled pods of all profiles that are lost, or whose node has a signal.
    pub fn list_at_risk_pods(&self) -> Vec<Arc<Pod>> {
        let mut has_signal_by_node = HashMap::new();
        self.pods.list_all(|cached| {
            let has_signal = has_signal_by_node
                .entry(cached.node_name.clone()?)
                .or_insert_with_key(|node_name| self.find_node_signal(node_name).is_some());
            (cached.is_lost || *has_signal).then(|| cached.pod.decompress())?
        })
    }

    pub fn list_followers(&self, profile: &StateStoreProfile) -> Vec<Arc<Job>> {
        self.followers.list_by_owner(get_namespace(profile), &profile.name_any(), |_, job| job.decompress())
    }

    /// Returns the placeholders of `profile`, oldest first.
    pub fn list_placeholders(&self, profile: &StateStoreProfile) -> Vec<Placeholder> {
        let (namespace, name) = (get_namespace(profile), profile.name_any());
        let pods = self.placeholder_pods.list_by_owner(namespace, &name, |_, pod| pod.decompress());
        let attach_node = |job: Arc<Job>| {
            let pod = pods.iter().find(|pod| is_owned_by(pod, &job));
            Placeholder { scheduled_node: pod.and_then(|pod| pod.node_name()).map(str::to_owned), job }
        };
        let jobs = self.placeholder_jobs.list_by_owner(namespace, &name, |_, job| job.decompress());
        sort_oldest_first(jobs).into_iter().map(attach_node).collect()
    }

    /// Returns the profile `profile_name` in the namespace of `object`, and the pods of its job `job_name`.
    pub fn find_job(
        &self,
        object: &impl ResourceExt,
        profile_name: &str,
        job_name: &str,
    ) -> Option<(Arc<StateStoreProfile>, JobPods)> {
        let profile = self.profiles.get(&ObjectRef::new(profile_name).within(get_namespace(object)))?;
        let pods = JobPods::group_by_job(&profile, &self.list_pods(&profile)).remove(job_name);
        Some((profile, pods.unwrap_or_default()))
    }

    /// Returns the automatic restores of `profile`, oldest first.
    pub fn list_recoveries(&self, profile: &StateStoreProfile) -> Vec<Arc<StateRestore>> {
        let mut restores = self.restores.list_by_profile(get_namespace(profile), &profile.name_any());
        restores.retain(|restore| restore.spec.snapshot.is_none());
        restores
    }

    /// Returns the user-requested restores of `profile` that have not ended, oldest first.
    pub fn list_requested_restores(&self, profile: &StateStoreProfile) -> Vec<Arc<StateRestore>> {
        let mut restores = self.restores.list_by_profile(get_namespace(profile), &profile.name_any());
        restores.retain(|restore| restore.spec.snapshot.is_some() && !restore.phase().is_final());
        restores
    }

    pub fn list_snapshots(&self, profile: &StateStoreProfile) -> Vec<Arc<StateSnapshot>> {
        self.snapshots.list_by_profile(get_namespace(profile), &profile.name_any())
    }

    /// Returns the ids of the snapshots from which jobs have started. The set covers all profiles, because a
    /// migrated job uses a snapshot of another profile.
    pub fn list_snapshots_in_use(&self) -> Arc<BTreeSet<String>> {
        self.snapshots_in_use.get_or_insert_with((), || {
            let profiles = self.profiles.state();
            let jobs = profiles.iter().flat_map(|profile| &profile.status).flat_map(|status| &status.jobs);
            let ids = jobs.flat_map(|job| &job.started_from).cloned();
            Arc::new(ids.chain(self.invalid.list_snapshots_in_use()).collect())
        })
    }

    /// Returns the archive Jobs of `owner` with their pods, oldest first.
    pub fn list_archive_jobs(&self, owner: &impl ResourceExt) -> Vec<ArchiveJob> {
        let (namespace, uid) = (get_namespace(owner), owner.uid().unwrap_or_default());
        let attach_pods = |job: Arc<Job>| {
            let is_owned_by_job = |pod: &Arc<Pod>| is_owned_by(pod, &job);
            let pods = self
                .archive_pods
                .list_by_owner(namespace, &uid, |_, pod| pod.decompress().filter(is_owned_by_job));
            ArchiveJob { pods: sort_oldest_first(pods), job }
        };
        let jobs = self.archive_jobs.list_by_owner(namespace, &uid, |_, job| job.decompress());
        sort_oldest_first(jobs).into_iter().map(attach_pods).collect()
    }
}

fn is_owned_by(pod: &Pod, job: &Job) -> bool {
    pod.owner_references().iter().any(|reference| Some(&reference.uid) == job.meta().uid.as_ref())
}

fn get_namespace(object: &impl Resource) -> &str {
    object.meta().namespace.as_deref().unwrap_or_default()
}

/// The sort is stable and `OwnerIndex` lists by name, so objects of the same age are ordered by name.
fn sort_oldest_first<K: Resource>(mut objects: Vec<Arc<K>>) -> Vec<Arc<K>> {
    objects.sort_by_key(|object| object.creation_timestamp());
    objects
}
