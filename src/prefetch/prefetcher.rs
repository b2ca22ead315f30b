//! Decides which files to download next, from the plan, the hooks' requests and earlier failures.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::task::JoinError;
use tracing::debug;

use super::{
    active_downloads::{ActiveDownloads, FinishedDownload},
    bandwidth::{NewFileMeter, compute_adaptive_bandwidth},
    cache::{Cache, CacheKey},
    command_reader::CommandReader,
    disk_manager::DiskManager,
    error::PrefetchError,
    failure_tracker::FailureTracker,
    hook_requests::HookRequests,
    inventory::Inventory,
    options::PrefetchOptions,
    plan::PrefetchPlan,
    retry::DownloadRetries,
    status_reporter::StatusReporter,
    watcher::{PollInput, PollResult},
};
use crate::{
    engine::StateFile,
    protocol::{Announcement, FollowerStatus},
    store::Stores,
};

/// Every poll checks the free disk space. It sends requests only for locations whose `PollSchedule` is due.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const UNTHROTTLED_POLL_INTERVAL: Duration = Duration::from_millis(300);

pub struct Prefetcher {
    cache: Cache,
    options: PrefetchOptions,
    commands: CommandReader,
    disk: DiskManager,
    new_file_meter: NewFileMeter,
    inventory: Inventory,
    downloads: ActiveDownloads,
    retries: DownloadRetries,
    requests: HookRequests,
    failures: FailureTracker,
    reporter: StatusReporter,
    /// Whether a download has failed, possibly because a newer checkpoint has superseded its file.
    needs_scan: bool,
    /// Whether a command has arrived that may change the scope.
    has_new_command: bool,
    is_unthrottled: bool,
}

impl Prefetcher {
    pub fn new(cache: Cache, stores: Arc<Stores>, options: PrefetchOptions) -> Self {
        let (mut disk, mut inventory) = (DiskManager::new(cache.clone(), &options), Inventory::default());
        // The first budget must include the files of an earlier process. The first poll reports any error.
        disk.refresh_inventory(&mut inventory).ok();
        Self {
            commands: CommandReader::new(cache.clone(), &options),
            disk,
            new_file_meter: NewFileMeter::default(),
            inventory,
            downloads: ActiveDownloads::new(stores, cache.clone(), &options),
            retries: DownloadRetries::default(),
            requests: HookRequests::new(cache.clone(), options.on_demand),
            failures: FailureTracker::new(&options),
            reporter: StatusReporter::new(cache.clone(), &options),
            needs_scan: false,
            has_new_command: false,
            is_unthrottled: false,
            cache,
            options,
        }
    }

    pub fn apply_commands(&mut self, announcement: &Announcement) {
        self.retries.follower_count = announcement.follower_count.into();
        self.disk.reserved_bytes = announcement.reserved_bytes;
        self.has_new_command |= self.commands.read_changes();
    }

    /// Whether a restore is imminent or in progress.
    pub fn is_serving_restore(&self) -> bool {
        self.is_unthrottled || self.requests.has_requests()
    }

    /// Whether every planned file has been downloaded.
    pub fn is_complete(&self) -> bool {
        self.is_idle() && !self.retries.has_failures()
    }

    /// `elapsed` is the time since the last poll finished.
    pub fn is_poll_due(&self, elapsed: Duration) -> bool {
        if self.options.follow {
            let interval = if self.is_unthrottled { UNTHROTTLED_POLL_INTERVAL } else { POLL_INTERVAL };
            self.needs_urgent_scan() || self.has_new_command || elapsed >= interval
        } else {
            self.is_idle() && self.retries.has_failures()
        }
    }

    pub fn start_poll(&mut self) -> PollInput {
        let scan_started_at = self.needs_urgent_scan().then(Instant::now);
        (self.needs_scan, self.has_new_command) = (false, false);
        let assignment = self.commands.assignment().cloned();
        let mut scope = self.requests.collect_requested_partitions(self.inventory.plan());
        scope.extend(assignment.iter().flat_map(|directories| directories.iter().cloned()));
        PollInput {
            scope: self.options.on_demand.then_some(scope),
            assignment,
            requested_files: self.requests.unplanned_names().clone(),
            max_bytes: self.disk.compute_max_bytes(&self.inventory),
            scan_started_at,
        }
    }

    /// Returns an error only if the process should exit.
    pub fn apply_poll_result(&mut self, result: PollResult) -> Result<(), Arc<PrefetchError>> {
        self.requests.record_scan(result.scan_started_at);
        self.reporter.record_poll(&result);
        self.requests.record_discovered_partitions(&result.discovered_partitions);
        if let Some(plan) = result.plan {
            self.apply_plan(plan);
        }
        let download_error = if self.options.follow {
            self.retries.find_persistent_error()
        } else {
            self.retries.find_error()
        };
        let is_scope_known = result.assignment.is_some() || !self.options.on_demand;
        let is_urgent = self.options.follow && result.scan_started_at.is_some();
        let cache_error =
            self.synchronize_with_disk(result.is_plan_complete && is_scope_known, is_urgent).err();
        self.rebuild_queue();
        let cache_error = cache_error.map(|error| Arc::new(PrefetchError::CacheUnusable(error)));
        let error = result.error.or(cache_error).or(download_error);
        self.failures.record_poll(error, result.has_new_error, Instant::now())
    }

    /// Starts only enough files to keep the connections busy, so that an urgent file never waits long.
    pub fn start_downloads(&mut self) {
        if self.options.follow {
            self.start_due_trial();
        }
        while !self.downloads.is_saturated()
            && let Some((key, file)) = self.inventory.pop_queued_file()
        {
            // An awaited file is queued twice.
            if !self.is_missing(key) {
                continue;
            }
            let is_blocked_by_circuit = self.retries.is_circuit_open() && !self.requests.is_awaited(key);
            if is_blocked_by_circuit || self.requests.has_awaited_files() && !self.requests.is_urgent(&file) {
                self.inventory.queue.push(key);
                return;
            }
            self.start_download(key, file, false);
        }
    }

    /// Returns `None` if no download is running.
    pub async fn join_next_download(&mut self) -> Option<Result<FinishedDownload, JoinError>> {
        self.downloads.join_next().await
    }

    pub fn finish_download(&mut self, key: CacheKey, result: Result<(), PrefetchError>) {
        self.downloads.remove(key);
        let Some(size) = self.inventory.plan().files.get(&key).map(|file| file.extent.size()) else {
            return self.retries.cancel_trial(key);
        };
        match result {
            Ok(()) => {
                self.inventory.insert_object(key, size);
                if self.retries.record_success(key) {
                    self.rebuild_queue();
                }
            }
            Err(error) => {
                self.needs_scan |= !self.retries.has_failures();
                self.retries.record_failure(key, error, Instant::now());
            }
        }
    }

    /// Gives priority to the files that hooks are waiting for, and suspends the bandwidth limit for a restore.
    pub fn serve_hook_requests(&mut self) {
        let received_bytes = self.downloads.get_received_bytes();
        let has_new_urgent_subtask =
            self.requests.poll_requests(&mut self.inventory, &self.retries, received_bytes);
        let was_unthrottled = std::mem::replace(&mut self.is_unthrottled, self.cache.is_unthrottled());
        if self.is_unthrottled && !was_unthrottled && self.options.follow {
            // A restore must not wait for the retry delay of an outage that may have ended.
            self.retries.reset();
            self.requests.reset_rejection_period();
        }
        self.downloads.set_unthrottled(self.is_unthrottled || self.requests.has_urgent_subtasks());
        if has_new_urgent_subtask {
            // The job is blocked on the urgent files, so other downloads are aborted. They resume later.
            let is_urgent =
                |key| self.inventory.plan().files.get(&key).is_some_and(|file| self.requests.is_urgent(file));
            for key in self.downloads.abort_unless(is_urgent) {
                self.retries.cancel_trial(key);
            }
            self.rebuild_queue();
        }
    }

    pub fn build_status(&mut self) -> FollowerStatus {
        self.reporter.build_status(&self.inventory, &self.downloads, self.failures.message())
    }

    pub fn publish_status(&mut self, status: &FollowerStatus) {
        self.reporter.publish_status(status);
    }

    fn is_idle(&self) -> bool {
        (self.inventory.queue.is_empty() || self.retries.is_circuit_open()) && self.downloads.is_empty()
    }

    fn needs_urgent_scan(&self) -> bool {
        self.needs_scan || self.requests.needs_scan()
    }

    fn is_missing(&self, key: CacheKey) -> bool {
        !self.inventory.is_cached(key) && !self.downloads.contains(key) && !self.retries.has_failed(key)
    }

    fn apply_plan(&mut self, plan: PrefetchPlan) {
        debug!(
            checkpoint = plan.checkpoint,
            files = plan.files.len(),
            bytes = plan.total_bytes,
            "read a checkpoint"
        );
        self.retries.retain_planned(|key| self.options.follow && plan.files.contains_key(&key));
        self.requests.reset_urgency_if_idle();
        if self.options.adaptive_bandwidth {
            let new_bytes = plan.sum_new_bytes(self.inventory.plan());
            let new_bytes_per_second = self.new_file_meter.record_plan(new_bytes, Instant::now());
            self.downloads.set_bandwidth(compute_adaptive_bandwidth(plan.total_bytes, new_bytes_per_second));
        }
        self.inventory.set_plan(plan);
    }

    /// Updates the inventory from the disk, and deletes unplanned files if `is_plan_complete`.
    fn synchronize_with_disk(&mut self, is_plan_complete: bool, is_urgent: bool) -> io::Result<()> {
        let missing_bytes = self.inventory.plan().total_bytes - self.inventory.cached_bytes();
        // Listing and deleting would delay the files that a hook is waiting for, so a later poll does both.
        if is_urgent && self.requests.has_requests() && self.disk.check_free_space(missing_bytes).is_ok() {
            return Ok(());
        }
        self.disk.refresh_inventory(&mut self.inventory)?;
        // Workers need the headroom more than this follower needs files that may turn out to be assigned.
        if is_plan_complete || self.options.follow && self.disk.is_disk_low() {
            self.disk.delete_unplanned_files(&mut self.inventory, |key| self.downloads.contains(key))?;
        }
        Ok(())
    }

    fn rebuild_queue(&mut self) {
        let (awaited, urgent_subtasks) = (self.requests.awaited_files(), self.requests.urgent_subtasks());
        self.inventory.queue = if self.inventory.is_fully_cached() {
            Vec::new()
        } else {
            self.inventory.plan().build_queue(|key| self.is_missing(key), awaited, urgent_subtasks)
        };
    }

    fn start_due_trial(&mut self) {
        let Some(key) = self.retries.start_due_trial(&self.inventory.queue, Instant::now()) else { return };
        let is_needed = !self.downloads.contains(key) && !self.inventory.is_cached(key);
        match self.inventory.plan().files.get(&key).filter(|_| is_needed) {
            Some(file) => self.start_download(key, file.clone(), true),
            None => self.retries.cancel_trial(key),
        }
    }

    fn start_download(&mut self, key: CacheKey, file: StateFile, is_trial: bool) {
        match self.disk.check_free_space(file.extent.size()) {
            Ok(()) => self.downloads.spawn_download(key, file, is_trial),
            Err(error) => self.finish_download(key, Err(error)),
        }
    }
}
