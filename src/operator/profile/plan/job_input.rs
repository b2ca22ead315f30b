//! The input of the planners that handle one streaming job.

use std::{collections::HashMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::ResourceExt;

use crate::{
    api::{JobStatus, SelectedSnapshot, StateStoreProfile, names::JOB_LABEL},
    engine::{JobView, Partitions, job_pods::JobPods},
    jobs::follower_job,
    kubernetes::pod::PodExt,
    mutation::has_agent_volume,
    operator::profile::observation::{ProfileObservation, get_age},
    protocol::DiskReport,
};

const WORKER_STARTUP_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);

pub struct JobInput<'a> {
    pub profile: &'a StateStoreProfile,
    pub observed: &'a ProfileObservation,
    pub name: &'a str,
    pub pods: &'a JobPods,
    /// The job's entry in the profile's stored status.
    pub previous_status: Option<&'a JobStatus>,
    /// The job's existing follower Jobs.
    pub followers: Vec<&'a Job>,
    pub now: Timestamp,
    followers_by_node: HashMap<&'a str, Vec<&'a Job>>,
    live_workers_by_node: HashMap<&'a str, Vec<&'a Pod>>,
}

impl<'a> JobInput<'a> {
    pub fn new(
        profile: &'a StateStoreProfile,
        observed: &'a ProfileObservation,
        name: &'a str,
        pods: &'a JobPods,
        now: Timestamp,
    ) -> Self {
        let belongs_to_job =
            |follower: &&Job| follower.labels().get(JOB_LABEL).is_some_and(|job| job == name);
        let followers: Vec<_> = observed.followers.iter().map(Arc::as_ref).filter(belongs_to_job).collect();
        Self {
            profile,
            observed,
            name,
            pods,
            previous_status: profile.find_job(name),
            followers_by_node: group_by_node(followers.iter().copied(), follower_job::get_node_name),
            live_workers_by_node: group_by_node(pods.iter_live_workers().map(Arc::as_ref), Pod::node_name),
            followers,
            now,
        }
    }

    pub fn get_view(&self) -> Option<&'a JobView> {
        self.observed.get_view(self.name)
    }

    pub fn is_recovering(&self) -> bool {
        self.observed.is_recovering(self.name)
    }

    /// Returns the snapshot of the job's requested restore, if it is to be prefetched on at least one node.
    pub fn find_requested_snapshot(&self) -> Option<&'a SelectedSnapshot> {
        let request = self.observed.restore_requests.iter().find(|restore| restore.spec.job == self.name)?;
        request.selected_snapshot().filter(|snapshot| snapshot.nodes > 0)
    }

    /// Returns the oldest live worker, whose scheduling constraints and identity represent the job's.
    pub fn find_oldest_worker(&self) -> Option<&'a Pod> {
        self.pods.iter_live_workers().next().map(Arc::as_ref)
    }

    pub fn get_partitions(&self) -> Option<&'a Partitions> {
        self.get_view()?.partitions.as_ref()
    }

    /// Returns the engine's id of `worker`, if it is registered with the coordinator.
    pub fn get_worker_id(&self, worker: &Pod) -> Option<&'a String> {
        self.get_partitions()?.worker_ids.get(worker.metadata.name.as_ref()?)
    }

    /// Returns whether `worker` is new and has not registered with the coordinator yet.
    pub fn is_starting(&self, worker: &Pod) -> bool {
        self.get_worker_id(worker).is_none() && get_age(worker, self.now) < WORKER_STARTUP_TIMEOUT
    }

    /// Returns the healthy nodes on which a worker of the job could run and mount its volume, with their disks.
    pub fn list_eligible_nodes(&self) -> impl Iterator<Item = (&'a str, &'a DiskReport)> + use<'a> {
        self.observed.list_eligible_nodes(self.profile, self.find_oldest_worker())
    }

    /// Returns whether a live worker runs on `node`.
    pub fn has_worker(&self, node: &str) -> bool {
        self.live_workers_by_node.contains_key(node)
    }

    /// Returns whether a live worker on `node` mounts the node's cache.
    pub fn has_worker_with_cache(&self, node: &str) -> bool {
        self.live_workers_by_node.get(node).into_iter().flatten().any(|pod| has_agent_volume(pod))
    }

    pub fn list_followers_on(&self, node: &str) -> impl Iterator<Item = &'a Job> {
        self.followers_by_node.get(node).into_iter().flatten().copied()
    }
}

fn group_by_node<'a, T>(
    objects: impl Iterator<Item = &'a T>,
    get_node_name: impl Fn(&'a T) -> Option<&'a str>,
) -> HashMap<&'a str, Vec<&'a T>> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    for (node, object) in objects.filter_map(|object| Some((get_node_name(object)?, object))) {
        groups.entry(node).or_default().push(object);
    }
    groups
}
