//! Which of the planned files are cached, and which are queued. No I/O.

use std::collections::HashMap;

use super::{cache::CacheKey, plan::PrefetchPlan};
use crate::engine::StateFile;

#[derive(Default)]
pub struct Inventory {
    plan: PrefetchPlan,
    /// The sizes of the published files, including those outside the plan.
    object_sizes: HashMap<CacheKey, u64>,
    stored_bytes: u64,
    cached_count: usize,
    cached_bytes: u64,
    revision: u64,
    /// The files to download. The last element is the next.
    pub queue: Vec<CacheKey>,
}

impl Inventory {
    pub fn plan(&self) -> &PrefetchPlan {
        &self.plan
    }

    /// The size of all published files.
    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes
    }

    /// The size of the files for which `is_cached` is true.
    pub fn cached_bytes(&self) -> u64 {
        self.cached_bytes
    }

    /// Increases whenever the plan or the published files change.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn set_plan(&mut self, plan: PrefetchPlan) {
        self.plan = plan;
        let sizes = self.plan.files.keys().filter_map(|key| self.get_cached_size(*key));
        (self.cached_count, self.cached_bytes) =
            sizes.fold((0, 0), |(count, sum), size| (count + 1, sum + size));
        self.revision += 1;
    }

    pub fn has_object(&self, key: CacheKey) -> bool {
        self.object_sizes.contains_key(&key)
    }

    /// Whether `key` is planned, and published with its expected size.
    pub fn is_cached(&self, key: CacheKey) -> bool {
        self.get_cached_size(key).is_some()
    }

    /// Returns `None` unless `is_cached` is true.
    pub fn get_cached_size(&self, key: CacheKey) -> Option<u64> {
        let size = self.plan.files.get(&key)?.extent.size();
        (self.object_sizes.get(&key) == Some(&size)).then_some(size)
    }

    pub fn insert_object(&mut self, key: CacheKey, size: u64) {
        self.remove_object(key);
        self.object_sizes.insert(key, size);
        self.stored_bytes += size;
        self.revision += 1;
        if self.is_cached(key) {
            self.cached_count += 1;
            self.cached_bytes += size;
        }
    }

    pub fn remove_object(&mut self, key: CacheKey) {
        if let Some(size) = self.get_cached_size(key) {
            self.cached_count -= 1;
            self.cached_bytes -= size;
        }
        if let Some(size) = self.object_sizes.remove(&key) {
            self.stored_bytes -= size;
            self.revision += 1;
        }
    }

    pub fn retain_objects(&mut self, should_keep: impl Fn(CacheKey) -> bool) {
        let keys: Vec<_> = self.object_sizes.keys().copied().filter(|key| !should_keep(*key)).collect();
        keys.into_iter().for_each(|key| self.remove_object(key));
    }

    pub fn remove_unplanned_objects(&mut self) {
        let keys: Vec<_> =
            self.object_sizes.keys().copied().filter(|key| !self.plan.files.contains_key(key)).collect();
        keys.into_iter().for_each(|key| self.remove_object(key));
    }

    pub fn pop_queued_file(&mut self) -> Option<(CacheKey, StateFile)> {
        let key = self.queue.pop()?;
        Some((key, self.plan.files.get(&key)?.clone()))
    }

    pub fn is_fully_cached(&self) -> bool {
        self.plan.checkpoint.is_some() && self.cached_count == self.plan.files.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::prefetch::plan::{
        CacheBudget,
        tests::{build_key, build_restore_set},
    };

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(17), ..ProptestConfig::default() })]

        #[test]
        fn incremental_totals_equal_recomputed_totals(
            steps in prop::collection::vec((0..4u8, 0..4usize, 1..3u64), 0..40),
        ) {
            let mut inventory = Inventory::default();
            for (operation, index, size) in steps {
                match operation {
                    0 => {
                        let restore_set = build_restore_set(&vec![(0, size); index]);
                        inventory.set_plan(PrefetchPlan::new([&restore_set], true, &CacheBudget::default()));
                    }
                    1 => inventory.insert_object(build_key(index), size),
                    2 => inventory.remove_object(build_key(index)),
                    _ => inventory.remove_unplanned_objects(),
                }
                let sizes: Vec<_> = (0..4).filter_map(|index| inventory.get_cached_size(build_key(index))).collect();
                prop_assert_eq!((inventory.cached_count, inventory.cached_bytes), (sizes.len(), sizes.iter().sum::<u64>()));
                prop_assert_eq!(inventory.stored_bytes, inventory.object_sizes.values().sum::<u64>());
            }
        }
    }
}
