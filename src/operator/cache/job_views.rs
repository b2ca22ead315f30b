//! Polls each job's coordinator in a separate task, so that a slow coordinator delays no other job.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, runtime::reflector::ObjectRef};
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout, timeout_at},
};
use tracing::debug;

use super::{triggers::TriggerSender, ttl_cache::TtlCache};
use crate::{
    api::{StateStoreProfile, names::compute_short_hash},
    engine::{JobView, job_pods::JobPods},
};

/// How long a reconcile waits for a coordinator. A later response triggers another reconcile.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_TIMEOUT: Duration = Duration::from_secs(60);
/// Without this delay, the late responses of two coordinators would keep triggering each other's next poll.
const SLOW_POLL_INTERVAL: Duration = Duration::from_secs(4);
/// How long a hook that has responded before may be unreachable, before its job is planned without the hook.
const HOOK_OUTAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// A profile that has had no reconcile for this long has been deleted.
const CACHE_TTL: Duration = Duration::from_secs(300);

type ViewResult = Result<JobView, String>;
/// Keyed by the uid of the coordinator's pod.
type Pollers = HashMap<Option<String>, Poller>;

pub struct CoordinatorPoller {
    http: reqwest::Client,
    reconcile_trigger: TriggerSender<ObjectRef<StateStoreProfile>>,
    /// Keyed by the profile's uid. A reconcile takes the pollers out of the mutex while it awaits them.
    pollers: TtlCache<Option<String>, Arc<Mutex<Pollers>>>,
}

#[derive(Default)]
struct Poller {
    pending: Option<PendingPoll>,
    next_poll_at: Option<Instant>,
    /// Identifies the live workers at the start of the last poll.
    workers_hash: String,
    last_result: Option<ViewResult>,
    has_hook_responded: bool,
    hook_unreachable_since: Option<Instant>,
}

struct PendingPoll {
    wait_deadline: Instant,
    receiver: oneshot::Receiver<ViewResult>,
}

impl CoordinatorPoller {
    pub fn new(
        http: reqwest::Client,
        reconcile_trigger: TriggerSender<ObjectRef<StateStoreProfile>>,
    ) -> Self {
        Self { http, reconcile_trigger, pollers: TtlCache::new(CACHE_TTL) }
    }

    /// Returns the view of each job that has a coordinator, within `RESPONSE_TIMEOUT`.
    pub async fn fetch_views(
        &self,
        profile: &StateStoreProfile,
        jobs: BTreeMap<String, JobPods>,
    ) -> BTreeMap<String, ViewResult> {
        let entry = self.pollers.get(&profile.uid());
        let mut previous_pollers =
            entry.map(|entry| std::mem::take(&mut *entry.value.lock())).unwrap_or_default();
        let mut polls = Vec::new();
        for (job, pods) in jobs {
            let Some(coordinator) = pods.find_coordinator() else { continue };
            let mut poller = previous_pollers.remove(&coordinator.uid()).unwrap_or_default();
            let live_pods = pods.select_live_pods();
            let workers_hash =
                compute_short_hash(live_pods.workers.iter().filter_map(|pod| pod.uid()).collect::<String>());
            // The recovery of a lost worker must not wait for `next_poll_at`.
            let is_due = poller.workers_hash != workers_hash
                || poller.next_poll_at.is_none_or(|time| time <= Instant::now());
            if poller.pending.is_none() && is_due {
                poller.workers_hash = workers_hash;
                poller.pending = Some(self.start_poll(profile, coordinator.clone(), live_pods));
            }
            let uid = coordinator.uid();
            polls.push(async move { ((job, poller.wait_for_view().await), (uid, poller)) });
        }
        let (views, pollers) = join_all(polls).await.into_iter().unzip();
        self.pollers.insert(profile.uid(), Arc::new(Mutex::new(pollers)));
        views
    }

    fn start_poll(&self, profile: &StateStoreProfile, coordinator: Arc<Pod>, pods: JobPods) -> PendingPoll {
        let (engine, reference) = (profile.spec.engine.implementation(), ObjectRef::from_obj(profile));
        let (http, reconcile_trigger) = (self.http.clone(), self.reconcile_trigger.clone());
        let ((sender, receiver), wait_deadline) = (oneshot::channel(), Instant::now() + RESPONSE_TIMEOUT);
        tokio::spawn(async move {
            let result = match timeout(POLL_TIMEOUT, engine.fetch_job_view(&http, &coordinator, &pods)).await
            {
                Ok(view) => view.map_err(|error| error.root_cause().to_string()),
                Err(_) => Err(format!("no complete response within {} s", POLL_TIMEOUT.as_secs())),
            };
            if sender.send(result).is_err() {
                debug!(coordinator = coordinator.name_any(), "discarded the response to an abandoned poll");
            } else if Instant::now() >= wait_deadline {
                reconcile_trigger.send(reference);
            }
        });
        PendingPoll { wait_deadline, receiver }
    }
}

impl Poller {
    /// Returns the pending poll's result if it arrives in time, and otherwise the last result.
    async fn wait_for_view(&mut self) -> ViewResult {
        if let Some(poll) = &mut self.pending
            && let Ok(received) = timeout_at(poll.wait_deadline, &mut poll.receiver).await
        {
            let result = received.unwrap_or_else(|_| Err("the poll of the coordinator panicked".to_owned()));
            let now = Instant::now();
            self.next_poll_at = (now >= poll.wait_deadline).then(|| now + SLOW_POLL_INTERVAL);
            self.pending = None;
            let result = result.map(|view| self.mask_hook_outage(view, now));
            self.last_result = Some(result.as_ref().map(strip_task_locations).map_err(String::clone));
            return result;
        }
        self.last_result.clone().unwrap_or_else(|| Ok(JobView::default()))
    }

    /// Returns `view` without its task locations during the first `HOOK_OUTAGE_TIMEOUT` of a hook's outage. The job
    /// then keeps the takeover status, the replicas and the routes that were planned from the hook's last report.
    fn mask_hook_outage(&mut self, view: JobView, now: Instant) -> JobView {
        let Some(slots) = view.partitions.as_ref().and_then(|partitions| partitions.slots.as_ref()) else {
            return view;
        };
        if !slots.is_hook_unreachable {
            (self.has_hook_responded, self.hook_unreachable_since) = (true, None);
            return view;
        }
        let outage_duration = now - *self.hook_unreachable_since.get_or_insert(now);
        if self.has_hook_responded && outage_duration < HOOK_OUTAGE_TIMEOUT {
            strip_task_locations(&view)
        } else {
            view
        }
    }
}

/// Tasks may have moved since an earlier poll, so its view must not delete a spare worker or replace a route.
fn strip_task_locations(view: &JobView) -> JobView {
    JobView { idle_workers: None, partitions: None, ..view.clone() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{Partitions, Slots};

    /// Completes one poll after `delay_seconds`, and returns whether the resulting view has partitions.
    async fn complete_poll(poller: &mut Poller, delay_seconds: u64, is_hook_unreachable: bool) -> bool {
        tokio::time::advance(Duration::from_secs(delay_seconds)).await;
        let slots = Some(Slots { is_hook_unreachable, ..Slots::default() });
        let partitions = Some(Partitions { slots, ..Partitions::default() });
        let (sender, receiver) = oneshot::channel();
        sender.send(Ok(JobView { partitions, ..JobView::default() })).unwrap();
        poller.pending = Some(PendingPoll { wait_deadline: Instant::now() + RESPONSE_TIMEOUT, receiver });
        poller.wait_for_view().await.unwrap().partitions.is_some()
    }

    #[tokio::test(start_paused = true)]
    async fn outage_of_a_hook_that_has_responded_is_masked_until_the_timeout() {
        let poller = &mut Poller::default();
        assert!(complete_poll(poller, 0, true).await, "the hook has never responded");
        for _ in 0..2 {
            assert!(complete_poll(poller, 5, false).await);
            assert!(!complete_poll(poller, 600, true).await, "the timeout starts with the first failure");
            assert!(!complete_poll(poller, 59, true).await);
            assert!(complete_poll(poller, 1, true).await);
        }
    }
}
