//! Records the workers that the kernel killed for exceeding their memory limit. Flink deletes such a pod immediately.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};
use kube::{ResourceExt, runtime::reflector::ObjectRef};

use super::{cluster::get_profile_reference, ttl_cache::TtlCache};
use crate::{api::StateStoreProfile, engine::Role};

/// Counts from the time of the kill, and is long enough for the profile's status to record it.
const KILL_TTL: SignedDuration = SignedDuration::from_mins(10);

/// Keyed by the pod's uid and the time of the kill.
pub struct OomKills(TtlCache<(Option<String>, Timestamp), Arc<Pod>>);

impl Default for OomKills {
    fn default() -> Self {
        Self(TtlCache::new(KILL_TTL.unsigned_abs()))
    }
}

impl OomKills {
    /// Records a recent OOM kill of `pod`, if it has one. Returns whether the kill was not recorded before.
    pub fn record_kill(&self, profile: &StateStoreProfile, pod: &Arc<Pod>) -> bool {
        let Some(killed_at) = find_kill_time(profile, pod).filter(|time| is_recent(*time)) else {
            return false;
        };
        let key = (pod.uid(), killed_at);
        let is_new = self.0.get(&key).is_none();
        self.0.insert(key, pod.clone());
        is_new
    }

    /// Returns the recently killed pods of `profile`, ordered by the time of the kill.
    pub fn list_killed_pods(&self, profile: &StateStoreProfile) -> Vec<Arc<Pod>> {
        let reference = Some(ObjectRef::from_obj(profile));
        let mut kills: Vec<_> = self.0.iter().map(|((_, killed_at), pod)| (killed_at, pod)).collect();
        kills.retain(|(killed_at, pod)| is_recent(*killed_at) && get_profile_reference(pod) == reference);
        kills.sort_by_key(|(killed_at, _)| *killed_at);
        kills.into_iter().map(|(_, pod)| pod).collect()
    }
}

fn is_recent(killed_at: Timestamp) -> bool {
    Timestamp::now().duration_since(killed_at) < KILL_TTL
}

/// Considers only the engine container of a worker, because the profile does not set a sidecar's memory.
fn find_kill_time(profile: &StateStoreProfile, pod: &Pod) -> Option<Timestamp> {
    let statuses = pod.status.as_ref()?.container_statuses.iter().flatten();
    let mut kills = statuses.filter_map(|status| Some((&status.name, find_oom_termination(status)?)));
    let (_, termination) = kills.find(|(container_name, _)| {
        let worker = profile
            .spec
            .engine
            .implementation()
            .detect_member(pod)
            .filter(|member| member.role == Role::Worker);
        worker
            .zip(pod.spec.as_ref())
            .is_some_and(|(worker, spec)| spec.containers[worker.container_index].name == **container_name)
    })?;
    Some(termination.finished_at.as_ref()?.0)
}

fn find_oom_termination(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    let states = status.state.iter().chain(&status.last_state);
    let mut terminations = states.filter_map(|state| state.terminated.as_ref());
    terminations.find(|termination| termination.reason.as_deref() == Some("OOMKilled"))
}
