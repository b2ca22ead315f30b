//! Groups the pods of a profile by streaming job and role.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::{api::StateStoreProfile, engine::Role, kubernetes::pod::PodExt};

/// The pods of one streaming job, oldest first.
#[derive(Clone, Default)]
pub struct JobPods {
    pub coordinators: Vec<Arc<Pod>>,
    pub workers: Vec<Arc<Pod>>,
}

impl JobPods {
    /// Returns `pods` by job name, without those that are neither a worker nor a coordinator.
    pub fn group_by_job(profile: &StateStoreProfile, pods: &[Arc<Pod>]) -> BTreeMap<String, Self> {
        let mut jobs = BTreeMap::<String, Self>::new();
        for pod in pods {
            if let Some((job, role)) = get_job_and_role(profile, pod) {
                let job = jobs.entry(job).or_default();
                if role == Role::Worker { &mut job.workers } else { &mut job.coordinators }.push(pod.clone());
            }
        }
        jobs
    }

    pub fn iter_live_workers(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.workers.iter().filter(|pod| pod.is_live())
    }

    pub fn select_live_pods(&self) -> Self {
        let coordinators = self.coordinators.iter().filter(|pod| pod.is_live()).cloned().collect();
        Self { coordinators, workers: self.iter_live_workers().cloned().collect() }
    }

    /// Returns a live coordinator, preferring a ready one. A standby JobManager forwards requests to the leader.
    pub fn find_coordinator(&self) -> Option<&Arc<Pod>> {
        self.coordinators.iter().filter(|pod| pod.is_live()).min_by_key(|pod| !pod.has_condition("Ready"))
    }
}

/// Returns the job name and the role of `pod`. If the pod names no job, the job name is the profile's name.
pub fn get_job_and_role(profile: &StateStoreProfile, pod: &Pod) -> Option<(String, Role)> {
    let member = profile.spec.engine.implementation().detect_member(pod)?;
    Some((member.job.unwrap_or_else(|| profile.name_any()), member.role))
}
