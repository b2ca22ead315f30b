//! Checks that a query's checkpoint has every state store that its batch wrote.
//!
//! The checkpoint reader finds stores by listing, so it cannot see a store whose files are all absent.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{
    checkpoint::read_record,
    layout::{COMMITS, OFFSETS, STATE},
    records::{Commit, is_keyless_schema, parse_partition_count},
    versions::VersionFile,
};
use crate::store::{Location, Stores};

/// A stream-stream join that has one of these stores has all four in each partition.
const JOIN_STORES: [&str; 4] =
    ["left-keyToNumValues", "left-keyWithIndexToValue", "right-keyToNumValues", "right-keyWithIndexToValue"];
/// The store that has no directory of its own below the partition's.
const DEFAULT_STORE: &str = "";

/// The state files of one query, indexed by operator id.
#[derive(Default)]
pub struct StateInventory(BTreeMap<u32, OperatorInventory>);

#[derive(Default)]
struct OperatorInventory {
    store_names: BTreeSet<String>,
    /// The partition index and name of each store that has a version file.
    populated_stores: BTreeSet<(u32, String)>,
    has_default_schema: bool,
}

impl StateInventory {
    /// `paths` are relative to the query's checkpoint directory.
    pub fn from_paths(paths: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let mut inventory = Self::default();
        for path in paths {
            let segments: Vec<_> = path.as_ref().split('/').collect();
            if let [STATE, operator_id, segments @ ..] = segments.as_slice()
                && let Ok(operator_id) = operator_id.parse()
            {
                inventory.0.entry(operator_id).or_default().add_file(segments);
            }
        }
        inventory
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the relative path of the first store that `batch` wrote and that has no version file.
    /// The offset log, commit log and schemas are read from `query`.
    pub async fn find_missing_store(
        &self,
        stores: &Stores,
        query: &Location,
        batch: i64,
    ) -> Result<Option<String>> {
        let store = stores.get_object_store(query)?;
        let [offsets, commit] = [OFFSETS, COMMITS].map(|log| query.child(log).child(&batch.to_string()));
        let (partition_count, commit) = futures::try_join!(
            read_record(&*store, &offsets, parse_partition_count),
            read_record(&*store, &commit, Commit::parse)
        )?;
        // Spark numbers a query's stateful operators from 0 without gaps.
        let Some(max_operator_id) = self.0.keys().copied().chain(commit.list_operator_ids()).max() else {
            return Ok(None);
        };
        for operator_id in 0..=max_operator_id {
            let directory = format!("{STATE}/{operator_id}");
            let Some(operator) = self.0.get(&operator_id) else { return Ok(Some(directory)) };
            let mut missing_store = operator.find_missing_store(partition_count);
            // A global limit and an aggregation without keys write only partition 0, although Spark
            // records the query's partition count for them too.
            if missing_store.is_some() && operator.has_default_schema {
                let schema = query.join_path(&format!("{directory}/0/_metadata/schema"));
                if read_record(&*store, &schema, is_keyless_schema).await? {
                    missing_store = operator.find_missing_store(Some(1));
                }
            }
            if let Some(path) = missing_store {
                return Ok(Some(format!("{directory}/{path}")));
            }
        }
        Ok(None)
    }
}

impl OperatorInventory {
    /// `segments` is the file's path below the operator's directory.
    fn add_file(&mut self, segments: &[&str]) {
        let (partition, store_name, file_name) = match *segments {
            [partition, "_metadata", "schema"] => {
                self.has_default_schema |= partition == "0";
                return;
            }
            [partition, file_name] => (partition, DEFAULT_STORE, file_name),
            [partition, store_name, file_name] => (partition, store_name, file_name),
            _ => return,
        };
        if let (Ok(partition), Some(_)) = (partition.parse(), VersionFile::parse(file_name)) {
            self.populated_stores.insert((partition, store_name.to_owned()));
            self.store_names.insert(store_name.to_owned());
            if JOIN_STORES.contains(&store_name) {
                self.store_names.extend(JOIN_STORES.map(str::to_owned));
            }
        }
    }

    /// Returns `PARTITION` or `PARTITION/STORE`. Without `partition_count`, only gaps are found.
    fn find_missing_store(&self, partition_count: Option<u32>) -> Option<String> {
        let Some((max_partition, _)) = self.populated_stores.last() else { return Some("0".to_owned()) };
        let partitions = 0..partition_count.unwrap_or(max_partition.saturating_add(1));
        let (partition, store_name) = partitions
            .flat_map(|partition| self.store_names.iter().map(move |name| (partition, name.clone())))
            .find(|store| !self.populated_stores.contains(store))?;
        Some(format!("{partition}/{store_name}").trim_end_matches('/').to_owned())
    }
}
