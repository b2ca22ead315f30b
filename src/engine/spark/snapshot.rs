//! How the archive copies a query's checkpoint directory, and how a query starts from the copy.

use std::collections::BTreeMap;

use anyhow::Result;
use async_trait::async_trait;
use serde_json::json;

use super::{
    completeness::StateInventory,
    layout::{COMMITS, OFFSETS, STATE},
    query_id, query_metadata, sink_log,
};
use crate::{
    api::FileSink,
    engine::{CheckpointLayout, FileSinkLog, RestoredPart, notation::is_uuid},
    store::{DirectoryListing, Location, Stores},
};

const SINK_ADVICE: &str = "\
    Each query has a new id, so Iceberg and Delta sinks receive the output since the snapshot again.\n\
    A file sink needs a new path, which fileSinks or --file-sink prepares.\n\
    A foreachBatch function that skips known batch ids needs a new key for them, such as Delta's txnAppId.\n";

pub struct SparkCheckpointLayout;

#[async_trait]
impl CheckpointLayout for SparkCheckpointLayout {
    fn is_stateful_directory(&self, listing: &DirectoryListing) -> bool {
        listing.directories.contains(COMMITS) && listing.directories.contains(STATE)
    }

    async fn list_coordinator_files(
        &self,
        stores: &Stores,
        directory: &Location,
        checkpoint_id: i64,
    ) -> Result<BTreeMap<String, u64>> {
        query_metadata::list_files(stores, directory, checkpoint_id).await
    }

    fn has_state_files(&self, paths: &[&str]) -> bool {
        !StateInventory::from_paths(paths).is_empty()
    }

    async fn find_missing_store(
        &self,
        stores: &Stores,
        directory: &Location,
        checkpoint_id: i64,
        paths: &[&str],
    ) -> Result<Option<String>> {
        StateInventory::from_paths(paths).find_missing_store(stores, directory, checkpoint_id).await
    }

    /// The form is `NUMBER-UUID.sst` or `NUMBER-UUID.log`. An unfinished copy of `NAME` is `.NAME.tmp.N` in HDFS,
    /// and `NAME#N` in a file system.
    fn is_pool_file(&self, name: &str) -> bool {
        let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        let temporary =
            name.strip_prefix('.').map_or(name.rsplit_once('#'), |rest| rest.rsplit_once(".tmp."));
        let name = temporary.filter(|(_, index)| is_number(index)).map_or(name, |(name, _)| name);
        let stem = name.strip_suffix(".sst").or(name.strip_suffix(".log"));
        stem.and_then(|stem| stem.split_once('-'))
            .is_some_and(|(number, uuid)| is_number(number) && is_uuid(uuid))
    }

    fn identity_path(&self) -> &'static str {
        query_id::METADATA_PATH
    }

    fn assign_identity(&self, original: &[u8], restored: Option<&[u8]>) -> Result<Vec<u8>> {
        query_id::assign_query_id(original, restored)
    }

    fn has_absolute_paths(&self, path: &str) -> bool {
        query_metadata::has_absolute_paths(path)
    }

    fn rewrite_paths(&self, content: &[u8], directory: &Location) -> Result<Vec<u8>> {
        query_metadata::rewrite_paths(content, directory)
    }

    /// Spark resumes from the newest entry of its offset log.
    fn is_resume_marker(&self, file: &Location) -> bool {
        file.parent().path.filename() == Some(OFFSETS)
    }

    fn file_sink_log(&self) -> Option<&'static FileSinkLog> {
        Some(&sink_log::FILE_SINK_LOG)
    }
}

pub fn format_restore_instructions(parts: &[RestoredPart], file_sinks: &[FileSink]) -> String {
    let format_part = |part: &RestoredPart| {
        let (batch, path) = (part.checkpoint_id, json!(part.directory.to_string()));
        let sink_options: String = (file_sinks.iter().filter(|sink| sink.belongs_to(part.name)))
            .map(|sink| format!("  and for its file sink: .option(\"path\", {})\n", json!(sink.path)))
            .collect();
        format!("To resume after batch {batch}: .option(\"checkpointLocation\", {path})\n{sink_options}")
    };
    parts.iter().map(format_part).collect::<String>() + SINK_ADVICE
}

#[cfg(test)]
mod tests {
    use crate::engine::is_pool_file;

    const UUID: &str = "0014db1f-3930-4d77-b76e-a316bd150270";

    #[test]
    fn only_spark_file_names_are_pool_files() {
        for name in ["000008-UUID.sst", "000003-UUID.log", ".000008-UUID.sst.tmp.1", "000008-UUID.sst#1"] {
            assert!(is_pool_file(&name.replace("UUID", UUID)), "{name}");
        }
        for name in ["server.log", "000008.sst", "web-UUID.log", "000008-UUID.sst.bak", "a/000008-UUID.sst"] {
            assert!(!is_pool_file(&name.replace("UUID", UUID)), "{name}");
        }
    }
}
