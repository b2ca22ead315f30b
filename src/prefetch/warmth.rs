//! Decides from which partitions a worker could restore now. No I/O.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::inventory::Inventory;
use crate::protocol::compute_percent;

const MIN_CACHED_PERCENT: i32 = 99;
/// A partition stays warm for this long while the files of a new checkpoint are downloaded.
const GRACE_PERIOD: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct WarmthTracker {
    /// By directory, the warm partitions, each with the time at which it fell below `MIN_CACHED_PERCENT`.
    warm_partitions: HashMap<String, Option<Instant>>,
    inventory_revision: u64,
    has_lagging_partitions: bool,
}

impl WarmthTracker {
    /// Returns whether any result of `is_warm` may have changed. Does no work while the cache is unchanged and
    /// no grace period is running.
    pub fn update_partitions(&mut self, inventory: &Inventory, now: Instant) -> bool {
        if self.inventory_revision == inventory.revision() && !self.has_lagging_partitions {
            return false;
        }
        let previous = std::mem::take(&mut self.warm_partitions);
        for (directory, partition) in &inventory.plan().partitions {
            let cached_bytes = partition.keys.iter().filter_map(|key| inventory.get_cached_size(*key)).sum();
            if compute_percent(cached_bytes, partition.total_bytes) >= MIN_CACHED_PERCENT {
                self.warm_partitions.insert(directory.clone(), None);
            } else if let Some(lagging_since) = previous.get(directory).map(|since| since.unwrap_or(now))
                && now - lagging_since < GRACE_PERIOD
            {
                self.warm_partitions.insert(directory.clone(), Some(lagging_since));
            }
        }
        self.inventory_revision = inventory.revision();
        self.has_lagging_partitions = self.warm_partitions.values().any(Option::is_some);
        true
    }

    pub fn is_warm(&self, directory: &str) -> bool {
        self.warm_partitions.contains_key(directory)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::prefetch::plan::{
        CacheBudget, PrefetchPlan,
        tests::{build_key, build_restore_set},
    };

    fn build_plan(files: &[(u32, u64)], max_bytes: u64) -> PrefetchPlan {
        let budget = CacheBudget { max_bytes: Some(max_bytes), ..CacheBudget::default() };
        PrefetchPlan::new([&build_restore_set(files)], true, &budget)
    }

    #[test]
    fn partition_is_warm_from_99_percent_until_its_grace_period_ends_or_it_is_omitted() {
        let (start, mut tracker, mut inventory) =
            (Instant::now(), WarmthTracker::default(), Inventory::default());
        let mut is_warm = |inventory: &Inventory, second| {
            tracker.update_partitions(inventory, start + Duration::from_secs(second));
            tracker.is_warm("0")
        };
        inventory.set_plan(build_plan(&[(0, 99), (0, 1)], 1000));
        assert!(!is_warm(&inventory, 0));
        inventory.insert_object(build_key(0), 99);
        assert!(is_warm(&inventory, 1));

        inventory.set_plan(build_plan(&[(0, 99), (0, 1), (0, 50)], 1000));
        assert_eq!([100, 129, 130].map(|second| is_warm(&inventory, second)), [true, true, false]);

        inventory.insert_object(build_key(2), 50);
        assert!(is_warm(&inventory, 131));
        inventory.set_plan(build_plan(&[(0, 99), (0, 1), (0, 50)], 149));
        assert!(!is_warm(&inventory, 132));
    }
}
