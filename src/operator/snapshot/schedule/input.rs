//! The input of the snapshot scheduler.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use kube::ResourceExt;

use crate::{
    api::{Snapshots, StateRestore, StateSnapshot, StateStoreProfile},
    engine::{JobView, job_pods::JobPods},
    jobs::archive_job::ArchiveJob,
};

/// The part of a profile's observation that the scheduler reads.
pub struct SchedulerInput<'a> {
    pub pods_by_job: &'a BTreeMap<String, JobPods>,
    /// By job, the coordinator's response or the request's error.
    pub views: &'a BTreeMap<String, Result<JobView, String>>,
    /// The snapshots of all of the profile's jobs, oldest first.
    pub snapshots: &'a [Arc<StateSnapshot>],
    /// The requested restores that are not in a final phase.
    pub restore_requests: &'a [Arc<StateRestore>],
    /// The ids of the snapshots that a job of any profile was started from.
    pub snapshots_in_use: &'a BTreeSet<String>,
    pub prune_jobs: &'a [ArchiveJob],
}

/// The input for planning the snapshots of one job.
pub struct JobInput<'a> {
    pub profile: &'a StateStoreProfile,
    pub spec: &'a Snapshots,
    pub scheduler: &'a SchedulerInput<'a>,
    pub name: &'a str,
    /// The snapshots of this job, oldest first.
    pub snapshots: Vec<&'a StateSnapshot>,
    pub now: Timestamp,
}

impl JobInput<'_> {
    pub fn get_archive_uri(&self) -> String {
        self.spec.get_archive_uri(&self.profile.namespace().unwrap_or_default(), self.name)
    }

    pub fn find_pods(&self) -> Option<&JobPods> {
        self.scheduler.pods_by_job.get(self.name)
    }
}
