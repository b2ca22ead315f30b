//! Tracks the control files that change which partitions a follower caches.

use std::{collections::BTreeSet, sync::Arc, time::SystemTime};

use super::{cache::Cache, options::PrefetchOptions};
use crate::protocol::ControlFile;

/// The directories of the assigned partitions.
pub type SharedAssignment = Arc<BTreeSet<String>>;

pub struct CommandReader {
    cache: Cache,
    awaits_assignment: bool,
    assignment: Option<SharedAssignment>,
    assignment_written_at: Option<SystemTime>,
    expected_partitions_written_at: Option<SystemTime>,
}

impl CommandReader {
    pub fn new(cache: Cache, options: &PrefetchOptions) -> Self {
        let has_fixed_assignment = options.on_demand && !options.await_assignment;
        Self {
            cache,
            awaits_assignment: options.await_assignment,
            assignment: has_fixed_assignment
                .then(|| Arc::new(options.assigned_partitions.iter().cloned().collect())),
            assignment_written_at: None,
            expected_partitions_written_at: None,
        }
    }

    /// `None` if the follower keeps all of the state, or has not received an assignment yet.
    pub fn assignment(&self) -> Option<&SharedAssignment> {
        self.assignment.as_ref()
    }

    /// Returns whether the assignment or the expected partitions have been written since the last call.
    pub fn read_changes(&mut self) -> bool {
        let has_changed = |file, written_at: &mut Option<SystemTime>| {
            let time = self.cache.get_command_time(file);
            std::mem::replace(written_at, time) != time
        };
        let has_new_assignment =
            self.awaits_assignment && has_changed(ControlFile::Assignment, &mut self.assignment_written_at);
        let has_new_expectation =
            has_changed(ControlFile::ExpectedPartitions, &mut self.expected_partitions_written_at);
        // The last assignment still applies after the cache directory has been deleted.
        if has_new_assignment && let Some(directories) = self.cache.read_assignment() {
            self.assignment = Some(Arc::new(directories));
        }
        has_new_assignment || has_new_expectation
    }
}
