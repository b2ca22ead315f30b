//! Decides which files the cache should hold, and in which order to fetch them. No I/O.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use super::cache::CacheKey;
use crate::engine::{RestoreSet, StateFile, SubtaskId};

#[derive(Debug, Default, PartialEq)]
pub struct PrefetchPlan {
    pub checkpoint: Option<i64>,
    pub files: HashMap<CacheKey, StateFile>,
    pub total_bytes: u64,
    /// The size of the files that exceed the budget.
    pub excess_bytes: u64,
    /// By directory, the partitions that fit in the budget.
    pub partitions: BTreeMap<String, PlannedPartition>,
    /// The directories of the partitions that do not fit.
    pub omitted_partitions: BTreeSet<String>,
}

#[derive(Debug, PartialEq)]
pub struct PlannedPartition {
    pub subtasks: BTreeSet<SubtaskId>,
    pub keys: Vec<CacheKey>,
    pub total_bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub struct CacheBudget {
    pub max_bytes: Option<u64>,
    /// The partitions that take precedence over those that are fetched on demand.
    pub assignment: Arc<BTreeSet<String>>,
    /// The partitions of the previous plan. They take precedence over others, which would have to be downloaded.
    pub resident_partitions: BTreeSet<String>,
}

/// The cacheable files of one partition.
struct PartitionFiles<'a> {
    directory: &'a String,
    subtasks: &'a BTreeSet<SubtaskId>,
    files: HashMap<CacheKey, &'a StateFile>,
}

impl PrefetchPlan {
    /// Plans each partition completely or not at all. The files of a restore set without partitions fill the rest
    /// of the budget, in the order of their subtasks.
    pub fn new<'a>(
        restore_sets: impl IntoIterator<Item = &'a RestoreSet>,
        rocksdb_only: bool,
        budget: &CacheBudget,
    ) -> Self {
        let (mut plan, mut partitions, mut other_files) = (Self::default(), Vec::new(), Vec::new());
        for restore_set in restore_sets {
            plan.checkpoint = plan.checkpoint.max(Some(restore_set.checkpoint_id));
            let is_cacheable =
                |file: &&StateFile| !file.may_change && (!rocksdb_only || file.kind.is_rocksdb());
            let files = restore_set.files.iter().filter(is_cacheable);
            if restore_set.partitions.is_empty() {
                other_files.extend(files);
            } else {
                partitions.extend(group_by_partition(restore_set, files));
            }
        }
        partitions.sort_by_key(|partition| {
            let directory = partition.directory;
            (
                !budget.assignment.contains(directory),
                !budget.resident_partitions.contains(directory),
                directory,
            )
        });
        other_files.sort_by_key(|file| file.subtask);

        let (max_bytes, mut excess_sizes) = (budget.max_bytes.unwrap_or(u64::MAX), HashMap::new());
        for PartitionFiles { directory, subtasks, files } in partitions {
            let sizes = files.iter().map(|(key, file)| (*key, file.extent.size()));
            let new_sizes = sizes.clone().filter(|(key, _)| !plan.files.contains_key(key));
            if plan.total_bytes + new_sizes.map(|(_, size)| size).sum::<u64>() > max_bytes {
                excess_sizes.extend(sizes);
                plan.omitted_partitions.insert(directory.clone());
            } else {
                let (keys, total_bytes) =
                    (files.keys().copied().collect(), sizes.map(|(_, size)| size).sum());
                plan.partitions.insert(
                    directory.clone(),
                    PlannedPartition { subtasks: subtasks.clone(), keys, total_bytes },
                );
                files.into_iter().for_each(|(key, file)| plan.insert_file(key, file));
            }
        }
        for file in other_files {
            let (key, size) = (compute_cache_key(file), file.extent.size());
            if plan.total_bytes + size > max_bytes {
                excess_sizes.insert(key, size);
            } else {
                plan.insert_file(key, file);
            }
        }
        excess_sizes.retain(|key, _| !plan.files.contains_key(key));
        plan.excess_bytes = excess_sizes.into_values().sum();
        plan
    }

    fn insert_file(&mut self, key: CacheKey, file: &StateFile) {
        self.files.entry(key).or_insert_with(|| {
            self.total_bytes += file.extent.size();
            file.clone()
        });
    }

    /// Returns the size of the files that the job has added to the partitions of `previous`.
    pub fn sum_new_bytes(&self, previous: &Self) -> u64 {
        let partitions =
            self.partitions.iter().filter(|(directory, _)| previous.partitions.contains_key(*directory));
        let keys = partitions.flat_map(|(_, partition)| &partition.keys);
        let new_keys = keys.filter(|key| !previous.files.contains_key(key));
        new_keys.filter_map(|key| self.files.get(key)).map(|file| file.extent.size()).sum()
    }

    /// Returns the keys for which `is_missing` is true. The last element is the next to fetch.
    ///
    /// `awaited_files` have the highest priority. The other files of `urgent_subtasks` follow, because a hook
    /// that waits for one file of a subtask requests the others next.
    pub fn build_queue(
        &self,
        is_missing: impl Fn(CacheKey) -> bool,
        awaited_files: &HashSet<CacheKey>,
        urgent_subtasks: &HashSet<SubtaskId>,
    ) -> Vec<CacheKey> {
        let mut queue: Vec<_> = self.files.iter().filter(|(key, _)| is_missing(**key)).collect();
        queue.sort_by_cached_key(|(key, file)| {
            (
                awaited_files.contains(key),
                urgent_subtasks.contains(&file.get_subtask_id()),
                Reverse(file.subtask),
                file.extent.size(),
                **key,
            )
        });
        queue.into_iter().map(|(key, _)| *key).collect()
    }
}

fn group_by_partition<'a>(
    restore_set: &'a RestoreSet,
    files: impl Iterator<Item = &'a StateFile>,
) -> Vec<PartitionFiles<'a>> {
    let mut files_by_subtask = HashMap::<_, Vec<_>>::new();
    for file in files {
        files_by_subtask.entry((file.operator.as_str(), file.subtask)).or_default().push(file);
    }
    let mut partitions = Vec::new();
    for (directory, subtasks) in &restore_set.partitions {
        let files = subtasks
            .iter()
            .filter_map(|(operator, index)| files_by_subtask.get(&(operator.as_str(), *index)));
        let files = files.flatten().map(|file| (compute_cache_key(file), *file)).collect();
        partitions.push(PartitionFiles { directory, subtasks, files });
    }
    partitions
}

/// Returns the key under which the hook looks up `file`.
fn compute_cache_key(file: &StateFile) -> CacheKey {
    CacheKey::from_name(&file.extent.format_request_name(&file.uri))
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::engine::{Extent, FileKind};

    /// Returns the key of the file at `index` in `build_restore_set`.
    pub fn build_key(index: usize) -> CacheKey {
        CacheKey::from_name(&format!("s3://b/{index}"))
    }

    /// Each of `files` is a subtask index and a size. Each subtask is a partition, named after its index.
    pub fn build_restore_set(files: &[(u32, u64)]) -> RestoreSet {
        let build_file = |(index, &(subtask, size))| StateFile {
            uri: format!("s3://b/{index}"),
            extent: Extent::Whole(size),
            kind: FileKind::Sst,
            may_change: false,
            operator: "op".into(),
            subtask,
        };
        RestoreSet {
            files: files.iter().enumerate().map(build_file).collect(),
            partitions: files
                .iter()
                .map(|file| (file.0.to_string(), [("op".into(), file.0)].into()))
                .collect(),
            ..RestoreSet::default()
        }
    }

    #[test]
    fn awaited_file_is_fetched_first_and_the_other_files_of_its_subtask_next() {
        let restore_set = build_restore_set(&[(0, 90), (1, 10), (1, 20), (0, 80)]);
        let plan = PrefetchPlan::new([&restore_set], true, &CacheBudget::default());
        let queue = plan.build_queue(
            |_| true,
            &[build_key(1)].into(),
            &[restore_set.files[1].get_subtask_id()].into(),
        );
        assert_eq!(queue, [3, 0, 2, 1].map(build_key));
    }

    #[test]
    fn assigned_resident_partition_is_omitted_last() {
        let budget = CacheBudget {
            max_bytes: Some(10),
            assignment: Arc::new(["1".into(), "2".into()].into()),
            resident_partitions: ["0".into(), "2".into()].into(),
        };
        let plan = PrefetchPlan::new([&build_restore_set(&[(0, 10), (1, 10), (2, 10)])], true, &budget);
        assert_eq!(Vec::from_iter(plan.partitions.keys()), ["2"]);
    }

    #[test]
    fn files_of_a_newly_assigned_partition_are_not_new_bytes() {
        let [previous, plan] = [&[(0, 1)][..], &[(0, 1), (0, 20), (1, 300)]]
            .map(|files| PrefetchPlan::new([&build_restore_set(files)], true, &CacheBudget::default()));
        assert_eq!(plan.sum_new_bytes(&previous), 20);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn plan_stays_within_its_budget_accounts_for_every_byte_and_splits_no_partition(
            files in prop::collection::vec((0..4u32, 0..1000u64), 0..30),
            max_bytes in 0..10_000u64,
            has_partitions: bool,
        ) {
            let mut restore_set = build_restore_set(&files);
            restore_set.partitions.retain(|_, _| has_partitions);
            let budget = CacheBudget { max_bytes: Some(max_bytes), ..CacheBudget::default() };
            let plan = PrefetchPlan::new([&restore_set, &restore_set], true, &budget);
            let planned_bytes: u64 = plan.files.values().map(|file| file.extent.size()).sum();
            prop_assert!(planned_bytes <= max_bytes && planned_bytes == plan.total_bytes);
            prop_assert_eq!(planned_bytes + plan.excess_bytes, files.iter().map(|file| file.1).sum::<u64>());
            prop_assert_eq!(plan.excess_bytes == 0, planned_bytes + plan.excess_bytes <= max_bytes);
            for (index, (subtask, _)) in files.iter().enumerate().filter(|_| has_partitions) {
                let is_omitted = plan.omitted_partitions.contains(&subtask.to_string());
                prop_assert_eq!(plan.files.contains_key(&build_key(index)), !is_omitted);
            }
        }
    }
}
