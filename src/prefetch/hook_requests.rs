//! Serves the requests that hooks write to the cache's `wanted/` directory while they wait for a file.

use std::{
    collections::{BTreeSet, HashSet},
    time::Instant,
};

use super::{
    cache::{Cache, CacheKey},
    inventory::Inventory,
    on_demand::OnDemandTracker,
    plan::PrefetchPlan,
    retry::DownloadRetries,
};
use crate::engine::{StateFile, SubtaskId, find_partition_directory};

pub struct HookRequests {
    cache: Cache,
    /// Whether a request adds its file's partition to the plan.
    is_on_demand: bool,
    /// The planned files that hooks are waiting for.
    awaited_files: HashSet<CacheKey>,
    /// The subtasks of which a hook has requested a file. The hook will request their other files next.
    urgent_subtasks: HashSet<SubtaskId>,
    /// The subtasks of the planned files that were requested since the last poll started.
    requested_subtasks: HashSet<SubtaskId>,
    /// The names in the current requests for files outside the plan.
    unplanned_names: BTreeSet<String>,
    has_requests: bool,
    on_demand: OnDemandTracker,
    /// When the last poll started that scanned every location.
    scan_started_at: Option<Instant>,
    /// The `received_bytes` of the previous `poll_requests`.
    last_received_bytes: u64,
}

impl HookRequests {
    pub fn new(cache: Cache, is_on_demand: bool) -> Self {
        Self {
            cache,
            is_on_demand,
            awaited_files: HashSet::new(),
            urgent_subtasks: HashSet::new(),
            requested_subtasks: HashSet::new(),
            unplanned_names: BTreeSet::new(),
            has_requests: false,
            on_demand: OnDemandTracker::default(),
            scan_started_at: None,
            last_received_bytes: 0,
        }
    }

    pub fn awaited_files(&self) -> &HashSet<CacheKey> {
        &self.awaited_files
    }

    pub fn urgent_subtasks(&self) -> &HashSet<SubtaskId> {
        &self.urgent_subtasks
    }

    pub fn unplanned_names(&self) -> &BTreeSet<String> {
        &self.unplanned_names
    }

    /// Whether the last `poll_requests` found any request.
    pub fn has_requests(&self) -> bool {
        self.has_requests
    }

    pub fn has_awaited_files(&self) -> bool {
        !self.awaited_files.is_empty()
    }

    pub fn has_urgent_subtasks(&self) -> bool {
        !self.urgent_subtasks.is_empty()
    }

    pub fn is_awaited(&self, key: CacheKey) -> bool {
        self.awaited_files.contains(&key)
    }

    pub fn is_urgent(&self, file: &StateFile) -> bool {
        self.urgent_subtasks.contains(&file.get_subtask_id())
    }

    /// Whether a request for an unplanned file arrived after the last scan started.
    pub fn needs_scan(&self) -> bool {
        self.on_demand.needs_scan(self.scan_started_at)
    }

    /// `started_at` is `None` for a poll that did not scan every location.
    pub fn record_scan(&mut self, started_at: Option<Instant>) {
        self.scan_started_at = started_at.or(self.scan_started_at);
    }

    /// Clears `urgent_subtasks` unless a hook is waiting for a file.
    pub fn reset_urgency_if_idle(&mut self) {
        if self.awaited_files.is_empty() {
            self.urgent_subtasks.clear();
        }
    }

    pub fn reset_rejection_period(&mut self) {
        self.on_demand.reset_rejection_period();
    }

    /// Keeps the partitions in which a scan has found requested files in the following plans.
    pub fn record_discovered_partitions(&mut self, directories: &[String]) {
        let now = Instant::now();
        directories.iter().for_each(|directory| self.on_demand.record_partition_request(directory, now));
    }

    /// Returns the partitions that hooks have requested recently, or that the operator expects them to request.
    pub fn collect_requested_partitions(&mut self, plan: &PrefetchPlan) -> BTreeSet<String> {
        let (now, subtasks) = (Instant::now(), std::mem::take(&mut self.requested_subtasks));
        for (directory, partition) in plan.partitions.iter().filter(|_| !subtasks.is_empty()) {
            if partition.subtasks.iter().any(|subtask| subtasks.contains(subtask)) {
                self.on_demand.record_partition_request(directory, now);
            }
        }
        for partition in self.cache.read_expected_partitions() {
            self.on_demand.record_partition_request(&partition, now);
        }
        self.on_demand.list_requested_partitions(now)
    }

    /// Moves requested files to the front of `inventory.queue`, and deletes requests for files that are cached,
    /// have failed, or are not in the plan. Returns whether a subtask has become urgent.
    ///
    /// A hook waits only while its request is touched, which happens while `received_bytes` grows.
    pub fn poll_requests(
        &mut self,
        inventory: &mut Inventory,
        retries: &DownloadRetries,
        received_bytes: u64,
    ) -> bool {
        let is_receiving = std::mem::replace(&mut self.last_received_bytes, received_bytes) != received_bytes;
        let (previous_urgent_count, now) = (self.urgent_subtasks.len(), Instant::now());
        let (mut awaited_files, mut unplanned_requests) = (HashSet::new(), Vec::new());
        let keys = self.cache.list_requests();
        self.has_requests = !keys.is_empty();
        self.unplanned_names.clear();
        for key in keys {
            if self.is_on_demand {
                // The hook is still writing the name. If it never finishes, its wait times out.
                let Some(name) = self.cache.read_request_name(key) else { continue };
                if let Some(partition) = find_partition_directory(&name) {
                    self.on_demand.record_partition_request(partition, now);
                } else if !inventory.plan().files.contains_key(&key) {
                    self.unplanned_names.insert(name);
                }
            }
            match inventory.plan().files.get(&key) {
                None => unplanned_requests.push(key),
                Some(file) if !retries.has_failed(key) && !self.cache.get_object_path(key).exists() => {
                    self.requested_subtasks.insert(file.get_subtask_id());
                    self.urgent_subtasks.insert(file.get_subtask_id());
                    inventory.remove_object(key);
                    awaited_files.insert(key);
                    if is_receiving {
                        self.cache.touch_request(key);
                    }
                }
                Some(_) => self.cache.delete_request(key),
            }
        }
        for key in self.on_demand.reject_requests(unplanned_requests, self.scan_started_at, now) {
            self.cache.delete_request(key);
        }
        self.on_demand.list_pending_requests(now).for_each(|key| self.cache.touch_request(key));
        inventory.queue.extend(awaited_files.difference(&self.awaited_files));
        self.awaited_files = awaited_files;
        self.urgent_subtasks.len() > previous_urgent_count
    }
}
