//! Polls the checkpoint locations, and rebuilds the plan when a checkpoint or the budget changes.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Instant,
};

use anyhow::{Result, bail};

use super::{
    backoff::sample_jitter,
    command_reader::SharedAssignment,
    counting_store::{CountingStore, PollCost},
    error::PrefetchError,
    options::PrefetchOptions,
    plan::{CacheBudget, PrefetchPlan},
    schedule::{PollKind, PollOutcome, PollSchedule, PollSignals},
};
use crate::{
    engine::{
        Checkpoint, CheckpointLocator, CheckpointOrder, ClaimedFileResolver, FileKind, PartitionScope,
        StateFile, are_latest_checkpoints,
    },
    protocol::Announcement,
    store::{Location, Stores},
};

pub struct Watcher {
    stores: Arc<Stores>,
    rocksdb_only: bool,
    is_following: bool,
    /// The scope of the last poll.
    scope: Option<BTreeSet<String>>,
    /// The partitions, the size and the excess of the last plan.
    planned_partitions: BTreeSet<String>,
    planned_bytes: u64,
    excess_bytes: u64,
    sources: Vec<Source>,
}

/// One checkpoint location.
struct Source {
    location: Location,
    locator: CheckpointLocator,
    claimed_files: ClaimedFileResolver,
    schedule: PollSchedule,
    /// Whether `location` belongs to a requested restore, which is cached in full whatever the scope.
    is_restore_location: bool,
    /// The partitions below `location` in the last poll's scope.
    partitions: BTreeSet<String>,
    /// Whether `partitions` has changed since the last successful scan.
    is_outdated: bool,
    /// The checkpoints that the last scan found.
    found: Vec<Checkpoint>,
    /// `found` with only the files that may be fetched, at their exact sizes.
    fetchable: Vec<Checkpoint>,
    /// Whether `fetchable` omits files until a restore is imminent.
    has_deferred_files: bool,
    /// The error of the last poll of `location`.
    error: Option<Arc<PrefetchError>>,
}

pub struct PollInput {
    /// The directories of the partitions to plan for. `None` means all.
    pub scope: Option<BTreeSet<String>>,
    pub assignment: Option<SharedAssignment>,
    /// The names of the requested files whose partitions are unknown.
    pub requested_files: BTreeSet<String>,
    pub max_bytes: Option<u64>,
    /// If present, every location that is not waiting for a retry is scanned. Otherwise, only those that are due.
    pub scan_started_at: Option<Instant>,
}

pub struct PollResult {
    /// Present if the poll was urgent.
    pub scan_started_at: Option<Instant>,
    /// Present if a checkpoint or the budget has changed.
    pub plan: Option<PrefetchPlan>,
    /// The error of an unreadable location. That location's last checkpoint stays in the plan.
    pub error: Option<Arc<PrefetchError>>,
    /// Whether a location failed in this poll, as opposed to an earlier one.
    pub has_new_error: bool,
    /// `PollInput::assignment`.
    pub assignment: Option<SharedAssignment>,
    /// The planned partitions outside the scope, which have a requested file.
    pub discovered_partitions: Vec<String>,
    /// Whether every location has been read with the current scope, so that files outside the plan can be deleted.
    pub is_plan_complete: bool,
    /// Whether there are restore locations, and the plan includes all of them.
    pub has_read_restore_locations: bool,
}

impl Watcher {
    /// `was_failing` is whether the previous process's last status had an error.
    pub fn new(
        stores: Arc<Stores>,
        locations: Vec<Location>,
        options: &PrefetchOptions,
        was_failing: bool,
    ) -> Self {
        let order =
            if options.follow { CheckpointOrder::LastWritten } else { CheckpointOrder::HighestNumber };
        let build_source = |location: Location, is_restore_location| Source {
            locator: CheckpointLocator::new(location.clone(), order),
            claimed_files: ClaimedFileResolver::new(options.claimed_savepoints.clone()),
            schedule: PollSchedule::new(was_failing, Instant::now()),
            location,
            is_restore_location,
            partitions: BTreeSet::new(),
            is_outdated: false,
            found: Vec::new(),
            fetchable: Vec::new(),
            has_deferred_files: false,
            error: None,
        };
        let job_sources = locations.into_iter().map(|location| build_source(location, false));
        let restore_sources =
            options.restore_locations.iter().map(|location| build_source(location.clone(), true));
        Self {
            stores,
            rocksdb_only: options.rocksdb_only,
            is_following: options.follow,
            scope: None,
            planned_partitions: BTreeSet::new(),
            planned_bytes: 0,
            excess_bytes: 0,
            sources: job_sources.chain(restore_sources).collect(),
        }
    }

    pub fn update_signals(&mut self, announcement: &Announcement, is_unthrottled: bool, now: Instant) {
        let poller_count = u32::from(announcement.follower_count.max(1)) * self.sources.len() as u32;
        for source in &mut self.sources {
            let is_source =
                |uri: &str| uri.parse().is_ok_and(|location: Location| location == source.location);
            let revision = announcement.revisions.iter().find(|(uri, _)| is_source(uri));
            let revision = revision.map(|(_, revision)| revision.clone());
            source.schedule.update_signals(PollSignals { revision, poller_count, is_unthrottled }, now);
        }
    }

    pub fn has_due_poll(&self, now: Instant) -> bool {
        self.sources.iter().any(|source| source.schedule.find_due_poll(now).is_some())
    }

    pub async fn poll_locations(&mut self, input: PollInput) -> PollResult {
        let PollInput { scope, assignment, requested_files, max_bytes, scan_started_at } = input;
        if scope != self.scope {
            let job_sources = self.sources.iter_mut().filter(|source| !source.is_restore_location);
            job_sources.for_each(|source| source.update_partitions(scope.as_ref()));
            self.scope = scope;
        }
        let (mut has_changed, mut has_new_error) = (self.has_budget_changed(max_bytes), false);
        let file_sets: Vec<_> =
            self.sources.iter().map(|source| self.select_requested_files(source, &requested_files)).collect();
        for (source, requested_files) in self.sources.iter_mut().zip(&file_sets) {
            if scan_started_at.is_some() {
                source.schedule.request_scan(PollKind::UrgentScan);
            }
            if let Some(kind) = source.schedule.find_due_poll(Instant::now()) {
                let request = PollRequest {
                    kind,
                    is_scoped: self.scope.is_some() && !source.is_restore_location,
                    requested_files,
                    rocksdb_only: self.rocksdb_only,
                    may_defer: self.is_following
                        && self.rocksdb_only
                        && source.schedule.may_defer_files(kind),
                };
                has_changed |= source.poll_store(&self.stores, request).await;
                has_new_error |= source.error.is_some();
            }
        }
        let plan = has_changed.then(|| self.build_plan(max_bytes, assignment.clone().unwrap_or_default()));
        let discovered_partitions = self.list_discovered_partitions(&requested_files);
        let mut restore_sources = self.sources.iter().filter(|source| source.is_restore_location).peekable();
        PollResult {
            scan_started_at,
            plan,
            error: self.sources.iter().rev().find_map(|source| source.error.clone()),
            has_new_error,
            assignment,
            discovered_partitions,
            is_plan_complete: self
                .sources
                .iter()
                .all(|source| source.has_checkpoint() && !source.is_outdated),
            has_read_restore_locations: restore_sources.peek().is_some()
                && restore_sources.all(Source::has_checkpoint),
        }
    }

    /// Whether workers have grown into the space of the last plan, or all of its omitted files fit now.
    fn has_budget_changed(&self, max_bytes: Option<u64>) -> bool {
        max_bytes.is_some_and(|max_bytes| {
            max_bytes < self.planned_bytes
                || self.excess_bytes > 0 && max_bytes >= self.planned_bytes + self.excess_bytes
        })
    }

    /// Returns the `names` that may be in the checkpoint of `source`, so that a request does not make every job of
    /// a session cluster parse its metadata again. A file below no location may be in any checkpoint.
    fn select_requested_files(&self, source: &Source, names: &BTreeSet<String>) -> BTreeSet<String> {
        let is_candidate = |name: &&String| {
            source.contains_uri(name) || !self.sources.iter().any(|other| other.contains_uri(name))
        };
        names.iter().filter(is_candidate).cloned().collect()
    }

    fn list_discovered_partitions(&self, requested_files: &BTreeSet<String>) -> Vec<String> {
        match &self.scope {
            Some(scope) if !requested_files.is_empty() => {
                self.planned_partitions.difference(scope).cloned().collect()
            }
            _ => Vec::new(),
        }
    }

    fn build_plan(&mut self, max_bytes: Option<u64>, assignment: SharedAssignment) -> PrefetchPlan {
        let resident_partitions = std::mem::take(&mut self.planned_partitions);
        let budget = CacheBudget { max_bytes, assignment, resident_partitions };
        let checkpoints = self.sources.iter().flat_map(|source| &source.fetchable);
        let restore_sets = checkpoints.map(|checkpoint| &checkpoint.restore_set);
        let plan = PrefetchPlan::new(restore_sets, self.rocksdb_only, &budget);
        self.planned_partitions = plan.partitions.keys().cloned().collect();
        (self.planned_bytes, self.excess_bytes) = (plan.total_bytes, plan.excess_bytes);
        plan
    }
}

#[derive(Clone, Copy)]
struct PollRequest<'a> {
    kind: PollKind,
    /// Whether to read only `Source::partitions`, and the partitions of `requested_files`.
    is_scoped: bool,
    requested_files: &'a BTreeSet<String>,
    rocksdb_only: bool,
    /// Whether a checkpoint without new state may be cached without its new MANIFEST and OPTIONS files.
    may_defer: bool,
}

impl Source {
    fn has_checkpoint(&self) -> bool {
        !self.found.is_empty()
    }

    fn contains_uri(&self, uri: &str) -> bool {
        uri.parse().is_ok_and(|location| self.location.contains(&location))
    }

    fn update_partitions(&mut self, scope: PartitionScope<'_>) {
        let partitions: BTreeSet<_> =
            scope.into_iter().flatten().filter(|uri| self.contains_uri(uri)).cloned().collect();
        if partitions != self.partitions {
            (self.partitions, self.is_outdated) = (partitions, true);
            self.schedule.request_scan(PollKind::Scan);
        }
    }

    /// Returns whether `fetchable` has changed.
    async fn poll_store(&mut self, stores: &Stores, request: PollRequest<'_>) -> bool {
        let (result, cost) = match stores.get_object_store(&self.location).map(CountingStore::new) {
            Ok(store) => (self.read_checkpoints(stores, &store, request).await, store.get_cost()),
            Err(error) => (Err(error), PollCost::default()),
        };
        let (outcome, has_changed) = *result.as_ref().unwrap_or(&(PollOutcome::Failed, false));
        self.is_outdated &= !matches!(outcome, PollOutcome::Scanned { .. });
        self.error = result.err().map(|error| Arc::new(PrefetchError::CheckpointUnreadable(error)));
        self.schedule.record_poll(request.kind, outcome, cost, sample_jitter(), Instant::now());
        has_changed
    }

    /// Also returns whether `fetchable` has changed.
    async fn read_checkpoints(
        &mut self,
        stores: &Stores,
        store: &CountingStore,
        request: PollRequest<'_>,
    ) -> Result<(PollOutcome, bool)> {
        if request.kind == PollKind::Probe && are_latest_checkpoints(store, &self.found).await? {
            return Ok((PollOutcome::Unchanged, false));
        }
        let scope = request.is_scoped.then_some(&self.partitions);
        let mut found = self.locator.find_newest_in(store, scope, request.requested_files).await?;
        for checkpoint in &mut found {
            self.claimed_files.resolve_uris(stores, &mut checkpoint.restore_set).await;
        }
        let is_unchanged = found == self.found;
        let has_new_state = !is_unchanged
            && (found.len() > self.found.len()
                || collect_state_uris(&found) != collect_state_uris(&self.found));
        let has_changelogs = list_files(&found).any(|file| file.kind == FileKind::Changelog);
        let outcome = PollOutcome::Scanned { has_new_state, has_changelogs };
        if is_unchanged && (request.may_defer || !self.has_deferred_files) {
            return Ok((outcome, false));
        }
        let mut fetchable = select_fetchable(&found, stores, request.rocksdb_only).await?;
        // An idle Flink job uploads new MANIFEST and OPTIONS files in every checkpoint, for every subtask.
        self.has_deferred_files = request.may_defer && !has_new_state;
        if self.has_deferred_files {
            let planned_uris: HashSet<_> = list_files(&self.fetchable).map(|file| &file.uri).collect();
            for checkpoint in &mut fetchable {
                let files = &mut checkpoint.restore_set.files;
                files.retain(|file| file.kind != FileKind::RocksdbOther || planned_uris.contains(&file.uri));
            }
        }
        (self.found, self.fetchable) = (found, fetchable);
        Ok((outcome, true))
    }
}

fn list_files(checkpoints: &[Checkpoint]) -> impl Iterator<Item = &StateFile> {
    checkpoints.iter().flat_map(|checkpoint| &checkpoint.restore_set.files)
}

/// Returns the URIs that change only when the job writes state.
fn collect_state_uris(checkpoints: &[Checkpoint]) -> HashSet<&str> {
    let is_state =
        |file: &&StateFile| matches!(file.kind, FileKind::Sst | FileKind::Changelog | FileKind::Snapshot);
    list_files(checkpoints).filter(is_state).map(|file| file.uri.as_str()).collect()
}

/// Returns the checkpoints of `found` with only the files that may be fetched, at their exact sizes.
async fn select_fetchable(
    found: &[Checkpoint],
    stores: &Stores,
    rocksdb_only: bool,
) -> Result<Vec<Checkpoint>> {
    let mut fetchable: Vec<_> =
        found.iter().filter(|checkpoint| checkpoint.unsupported_reason.is_none()).cloned().collect();
    if fetchable.is_empty()
        && let Some(Checkpoint { metadata, unsupported_reason: Some(reason), .. }) = found.first()
    {
        bail!("there is nothing to prefetch for {metadata}: {reason}");
    }
    let is_local = |file: &StateFile| file.uri.parse().is_ok_and(|location: Location| location.is_local());
    for checkpoint in &mut fetchable {
        // Otherwise, anyone who can write to the bucket could have this machine's files copied into the cache.
        if !checkpoint.metadata.is_local() {
            checkpoint.restore_set.files.retain(|file| !is_local(file));
        }
        // The checkpoint records the exact size of every RocksDB file, but not of all other files.
        if !rocksdb_only {
            checkpoint.fetch_exact_sizes(stores).await?;
        }
    }
    Ok(fetchable)
}
