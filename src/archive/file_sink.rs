//! Prepares new paths for the file sinks of restored Spark queries.
//!
//! A file sink skips every batch id in its log, whatever the query id, so a rewound query needs a new path.
//! Spark cannot compact the log in the new path unless that log has the entries up to the restored batch.

use super::error::{ArchiveResult, bail_permanent, ensure_permanent};
use crate::{
    api::FileSink,
    engine::{FileSinkLog, list_file_sink_logs},
    protocol::SnapshotReport,
    store::{DirectoryListing, Location, Stores},
};

/// File sinks whose paths contain no output.
pub struct NewFileSinks<'a> {
    stores: &'a Stores,
    sinks: Vec<(&'a FileSink, Location)>,
}

impl<'a> NewFileSinks<'a> {
    /// Writes nothing, so that a bad path is rejected before `checkpoint` is restored from `archive`.
    pub async fn validate(
        stores: &'a Stores,
        requested_sinks: &'a [FileSink],
        archive: &Location,
        checkpoint: Option<&Location>,
    ) -> ArchiveResult<Self> {
        let mut sinks: Vec<(_, Location)> = Vec::new();
        for sink in requested_sinks {
            let path: Location = sink.path.parse()?;
            // A checkpoint is often kept in a hidden directory of its sink, such as `_checkpoint`.
            let is_visible = |checkpoint: &&Location| {
                path.get_relative_path(&checkpoint.to_string()).is_none_or(|relative| !is_hidden(&relative))
            };
            let overlapping_location = (sinks.iter().map(|(_, other)| other))
                .chain([archive])
                .chain(checkpoint.filter(is_visible))
                .find(|other| other.contains(&path) || path.contains(other));
            if let Some(other) = overlapping_location {
                bail_permanent!("file sink {path} overlaps {other}; specify a separate path");
            }
            // The snapshot is not selected yet, so its engine is unknown.
            for format in list_file_sink_logs() {
                if let Some(name) = find_output(stores, &path, format).await? {
                    bail_permanent!("file sink {path} is not empty (found {name}); specify a new path");
                }
            }
            sinks.push((sink, path));
        }
        Ok(Self { stores, sinks })
    }

    /// Writes each sink's log up to its query's batch in `snapshot`. Idempotent.
    pub async fn write_logs(&self, snapshot: &SnapshotReport) -> ArchiveResult<()> {
        let layout = snapshot.engine.implementation().snapshot_strategy().checkpoint_layout();
        let Some(format) = layout.and_then(|layout| layout.file_sink_log()) else {
            ensure_permanent!(self.sinks.is_empty(), "{} has no file sink log to prepare", snapshot.engine);
            return Ok(());
        };
        let mut entries = Vec::new();
        for (sink, path) in &self.sinks {
            let batch = find_batch(sink, snapshot)?;
            let (names, log) = (
                (format.list_entry_names)(batch),
                self.stores.list_directory(&path.child(format.directory)).await?,
            );
            if let Some((name, _)) = list_files(&log).find(|(name, _)| !names.contains(name)) {
                bail_permanent!(
                    "file sink {path} has the log entry {name}, which a restore of batch {batch} does not \
                     write; specify a new path"
                );
            }
            entries.extend(names.iter().map(|name| log.location.child(name)));
        }
        for entry in entries {
            self.stores.write_object(&entry, format.empty_entry.to_vec()).await?;
        }
        Ok(())
    }
}

/// Returns the restored batch of the query that writes to `sink`.
fn find_batch(sink: &FileSink, snapshot: &SnapshotReport) -> ArchiveResult<i64> {
    let query_names: Vec<_> = snapshot.parts.iter().map(|(name, _)| name.as_str()).collect();
    let (path, query_names) = (&sink.path, query_names.join(", "));
    ensure_permanent!(
        sink.query.is_some() || snapshot.parts.len() == 1,
        "file sink {path} must name its query, one of: {query_names}"
    );
    match snapshot.parts.iter().find(|(name, _)| sink.belongs_to(name)) {
        Some((_, batch)) => Ok(*batch),
        None => bail_permanent!(
            "file sink {path} names the query {}, but snapshot {} has only: {query_names}",
            sink.query.as_deref().unwrap_or_default(),
            snapshot.id
        ),
    }
}

/// Returns the relative path of a data file, a data directory or a log entry that lists output.
async fn find_output(
    stores: &Stores,
    path: &Location,
    format: &FileSinkLog,
) -> ArchiveResult<Option<String>> {
    let log_directory = path.child(format.directory);
    let (listing, log) =
        futures::try_join!(stores.list_directory(path), stores.list_directory(&log_directory))?;
    let data =
        list_files(&listing).map(|(name, _)| name).chain(&listing.directories).find(|name| !is_hidden(name));
    let entry = list_files(&log).find(|(_, size)| *size != format.empty_entry.len() as u64);
    Ok(data.cloned().or(entry.map(|(name, _)| format!("{}/{name}", format.directory))))
}

/// Returns names and sizes, without S3A's directory markers and Hadoop's checksum and temporary files.
fn list_files(listing: &DirectoryListing) -> impl Iterator<Item = (&String, u64)> {
    let files = listing.files.iter().map(|(name, file)| (name, file.size));
    files.filter(|(name, size)| *size > 0 && !name.starts_with('.'))
}

/// Whether Spark's readers ignore the name. `_key=value` is a partition directory.
fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || name.starts_with('_') && !name.contains('=')
}
