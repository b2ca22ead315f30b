//! Builds the follower's status, and writes it and the heartbeat to the cache directory.

use std::time::Instant;

use tracing::warn;

use super::{
    active_downloads::ActiveDownloads, cache::Cache, command_reader::SharedAssignment, inventory::Inventory,
    meter::ProgressMeter, options::PrefetchOptions, warmth::WarmthTracker, watcher::PollResult,
};
use crate::{
    api::truncate_message,
    protocol::{FollowerStatus, PartitionSubset, hash_directories},
    store::Location,
};

/// The fields of `FollowerStatus` whose cost grows with the assignment.
#[derive(Clone, Default)]
struct AssignmentStatus {
    hash: Option<String>,
    warm_partitions: PartitionSubset,
    omitted_partitions: PartitionSubset,
}

pub struct StatusReporter {
    cache: Cache,
    meter: ProgressMeter,
    warmth: WarmthTracker,
    /// The assignment of the last finished poll.
    assignment: Option<SharedAssignment>,
    /// Derived from `assignment`. `None` if it must be built again.
    assignment_status: Option<AssignmentStatus>,
    restore_locations_hash: String,
    has_read_restore_locations: bool,
    /// Whether the last `publish_status` failed. Only the first of consecutive failures is logged.
    has_write_failed: bool,
}

impl StatusReporter {
    pub fn new(cache: Cache, options: &PrefetchOptions) -> Self {
        let restore_locations = options.restore_locations.iter().map(Location::to_string).collect();
        Self {
            cache,
            meter: ProgressMeter::new(Instant::now()),
            warmth: WarmthTracker::default(),
            assignment: None,
            assignment_status: None,
            restore_locations_hash: hash_directories(&restore_locations),
            has_read_restore_locations: false,
            has_write_failed: false,
        }
    }

    pub fn record_poll(&mut self, result: &PollResult) {
        self.has_read_restore_locations = result.has_read_restore_locations;
        if self.assignment != result.assignment {
            self.assignment_status = None;
        }
        self.assignment.clone_from(&result.assignment);
    }

    fn get_assignment_status(&mut self, inventory: &Inventory) -> AssignmentStatus {
        if self.warmth.update_partitions(inventory, Instant::now()) {
            self.assignment_status = None;
        }
        let Some(assignment) = &self.assignment else { return AssignmentStatus::default() };
        let is_omitted = |directory: &str| inventory.plan().omitted_partitions.contains(directory);
        let build_status = || AssignmentStatus {
            hash: Some(hash_directories(assignment)),
            warm_partitions: PartitionSubset::from_predicate(assignment, |directory| {
                self.warmth.is_warm(directory)
            }),
            omitted_partitions: PartitionSubset::from_predicate(assignment, is_omitted),
        };
        self.assignment_status.get_or_insert_with(build_status).clone()
    }

    pub fn build_status(
        &mut self,
        inventory: &Inventory,
        downloads: &ActiveDownloads,
        error: Option<&str>,
    ) -> FollowerStatus {
        let (plan, downloaded_bytes) = (inventory.plan(), downloads.get_received_bytes());
        let is_complete = inventory.is_fully_cached() && error.is_none();
        let metrics = self.meter.record_sample(is_complete, downloaded_bytes, Instant::now());
        let AssignmentStatus { hash, warm_partitions, omitted_partitions } =
            self.get_assignment_status(inventory);
        FollowerStatus {
            assignment_hash: hash,
            restore_locations_hash: self
                .has_read_restore_locations
                .then(|| self.restore_locations_hash.clone()),
            checkpoint: plan.checkpoint,
            file_count: plan.files.len() as u64,
            total_bytes: plan.total_bytes,
            excess_bytes: plan.excess_bytes,
            warm_partitions,
            omitted_partitions,
            cached_bytes: inventory.cached_bytes(),
            in_flight_bytes: downloads.sum_in_flight_bytes(),
            downloaded_bytes,
            lag_seconds: metrics.lag_seconds,
            bytes_per_second: metrics.bytes_per_second,
            error: error.map(truncate_message),
        }
    }

    /// Writes `status`, and the heartbeat if the follower can serve requests. Without a heartbeat, hooks do not
    /// wait, and the engine downloads its files itself.
    pub fn publish_status(&mut self, status: &FollowerStatus) {
        let mut result = self.cache.write_status(status);
        if status.checkpoint.is_some() && status.error.is_none() {
            result = result.and(self.cache.write_heartbeat());
        }
        if let Err(error) = &result
            && !self.has_write_failed
        {
            warn!(%error, "cannot write the status or the heartbeat to the cache directory");
        }
        self.has_write_failed = result.is_err();
    }
}
