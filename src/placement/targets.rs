//! Selects the worker that should run each partition.

use std::collections::HashMap;

use super::input::{PlacementInput, Worker};
use crate::engine::{Partition, Slots};

impl<'a> PlacementInput<'a> {
    /// Returns the worker that should run each of `partitions`, or `None` if its owner is lost.
    pub(super) fn select_target_workers(&self, partitions: &[Partition]) -> Vec<Option<&'a Worker<'a>>> {
        let indexes: HashMap<_, _> =
            self.workers.iter().enumerate().map(|(index, worker)| (worker.id, index)).collect();
        let mut targets: Vec<_> =
            partitions.iter().map(|partition| indexes.get(partition.owner.as_str()).copied()).collect();
        match self.slots {
            Some(slots) => self.assign_free_slots(slots, partitions, &indexes, &mut targets),
            None => self.balance_workers(partitions, &mut targets),
        }
        targets.into_iter().map(|target| Some(&self.workers[target?])).collect()
    }

    /// Gives each displaced partition a free regular slot of its job, preferably on a node that already caches it.
    fn assign_free_slots(
        &self,
        slots: &Slots,
        partitions: &[Partition],
        worker_indexes: &HashMap<&str, usize>,
        targets: &mut [Option<usize>],
    ) {
        let mut free_slots: Vec<_> = (slots.free_slots.iter())
            .filter_map(|slot| Some((*worker_indexes.get(slot.worker.as_str())?, &slot.directory_prefix)))
            .collect();
        free_slots.sort();
        let mut waiting: Vec<_> =
            (0..partitions.len()).filter(|index| self.is_displaced(&partitions[*index])).collect();
        for needs_replica in [true, false] {
            waiting.retain(|index| {
                let partition = &partitions[*index];
                let position = free_slots.iter().position(|(worker, prefix)| {
                    partition.directory.starts_with(*prefix)
                        && (!needs_replica || self.has_replica(self.workers[*worker].node, partition))
                });
                position.map(|position| targets[*index] = Some(free_slots.remove(position).0)).is_none()
            });
        }
    }

    /// Moves partitions until no worker has two more than another.
    fn balance_workers(&self, partitions: &[Partition], targets: &mut [Option<usize>]) {
        // For each index into `self.workers`, the indexes into `partitions`.
        let mut owned = vec![Vec::new(); self.workers.len()];
        for (index, worker) in
            targets.iter().enumerate().filter_map(|(index, worker)| Some((index, (*worker)?)))
        {
            owned[worker].push(index);
        }
        let worker_indexes = || 0..self.workers.len();
        while let Some(source) = worker_indexes().max_by_key(|worker| owned[*worker].len())
            && let Some(destination) = worker_indexes()
                .filter(|worker| self.workers[*worker].has_cache)
                .min_by_key(|worker| owned[*worker].len())
            && owned[source].len() > owned[destination].len() + 1
        {
            // Prefer a partition that needs no download: first at the destination, then for the replica that
            // the source's node will hold.
            let rank_partition = |index: usize| {
                [destination, source]
                    .map(|worker| self.has_replica(self.workers[worker].node, &partitions[index]))
            };
            let best_position =
                (0..owned[source].len()).max_by_key(|position| rank_partition(owned[source][*position]));
            let moved_index = owned[source].remove(best_position.unwrap_or(0));
            owned[destination].push(moved_index);
            targets[moved_index] = Some(destination);
        }
    }
}
