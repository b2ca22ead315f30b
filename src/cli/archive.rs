//! `statestore archive`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde_json::json;

use super::{
    error::CommandError,
    output::{self, Format},
};
use crate::{
    api::{ByteSize, EngineKind, FileSink},
    archive::{
        Archive, ArchiveError, PruneOutcome, SnapshotOptions, SnapshotSelector, file_sink::NewFileSinks,
    },
    engine::SnapshotStrategy,
    protocol::{SnapshotReport, encode_message},
    store::{Location, Stores},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[arg(short, long, global = true, value_enum, default_value_t = Format::Table)]
    output: Format,
    /// Also write the result to FILE as JSON
    #[arg(long, global = true, value_name = "FILE", hide = true)]
    report: Option<PathBuf>,
}

#[derive(clap::Args)]
struct ArchiveArgument {
    /// The job's archive: the profile's snapshots.location, then /NAMESPACE/JOB
    #[arg(value_name = "ARCHIVE", id = "archive", value_parser = Location::from_argument)]
    location: Location,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the complete snapshots, oldest first
    List(ArchiveArgument),
    /// Copy the newest committed batch of each Spark query
    Copy {
        #[command(flatten)]
        archive: ArchiveArgument,
        #[arg(required = true, value_name = "CHECKPOINT_DIRECTORY", value_parser = Location::from_argument)]
        queries: Vec<Location>,
        #[command(flatten)]
        options: SnapshotOptions,
    },
    /// Verify savepoints that Flink has written to ARCHIVE/snapshots/ID, and record them as a snapshot
    Adopt {
        #[command(flatten)]
        archive: ArchiveArgument,
        #[arg(required = true, value_name = "SAVEPOINT", value_parser = Location::from_argument)]
        savepoints: Vec<Location>,
        #[command(flatten)]
        options: SnapshotOptions,
    },
    /// Verify a snapshot, and print how to start a job from it
    Restore {
        #[command(flatten)]
        archive: ArchiveArgument,
        #[command(flatten)]
        selector: SnapshotSelector,
        /// For Spark, the new and empty checkpoint location
        #[arg(long, value_name = "DIRECTORY", value_parser = Location::from_argument)]
        into: Option<Location>,
        /// Accept that Spark repeats all output that it wrote after the snapshot
        #[arg(long)]
        accept_rewind: bool,
        /// For Spark, the new path of a file sink, where its log is initialized; repeat for each sink
        #[arg(long = "file-sink", value_name = "[QUERY=]PATH", requires = "into", value_parser = parse_file_sink)]
        file_sinks: Vec<FileSink>,
    },
    /// Delete the given snapshots, and the objects that no snapshot references
    Prune {
        #[command(flatten)]
        archive: ArchiveArgument,
        #[arg(value_name = "ID")]
        ids: Vec<String>,
        /// A running Flink job's checkpoint directory; snapshots whose files the job references are kept
        #[arg(long, value_name = "DIRECTORY", value_parser = Location::from_argument)]
        running: Vec<Location>,
    },
}

pub async fn run(arguments: Arguments) -> Result<(), CommandError> {
    let stores = Stores::default();
    let open_archive = |archive: &ArchiveArgument| Archive::new(&stores, archive.location.clone());
    let (json, text) = match &arguments.action {
        Action::List(archive) => {
            let mut snapshots = Vec::new();
            for result in open_archive(archive)?
                .read_manifests(|id, manifest| manifest.to_report(id))
                .await?
                .into_values()
            {
                match result {
                    Err(ArchiveError::Permanent(error)) => eprintln!("{error:#}"),
                    result => snapshots.extend(result?),
                }
            }
            snapshots.sort_by_key(|snapshot| snapshot.created_at);
            (json!({"snapshots": snapshots}), format_snapshot_table(&snapshots))
        }
        Action::Copy { archive, queries, options } => {
            let engine = find_engine(SnapshotStrategy::is_checkpoint_copy)?;
            describe_new_snapshot(open_archive(archive)?.take_snapshot(options, engine, queries).await?)
        }
        Action::Adopt { archive, savepoints, options } => {
            let engine = find_engine(SnapshotStrategy::is_savepoint)?;
            describe_new_snapshot(open_archive(archive)?.take_snapshot(options, engine, savepoints).await?)
        }
        Action::Restore { archive, selector, into, accept_rewind, file_sinks } => {
            if into.is_some() && !accept_rewind {
                return Err(CommandError::Other(anyhow!(
                    "Spark would repeat all output that it wrote after the snapshot; add --accept-rewind. A file \
                     sink skips the batch ids in its log, so give each sink a new path with --file-sink"
                )));
            }
            let new_sinks =
                NewFileSinks::validate(&stores, file_sinks, &archive.location, into.as_ref()).await?;
            let snapshot = open_archive(archive)?.restore_snapshot(selector, into.as_ref()).await?;
            new_sinks.write_logs(&snapshot).await?;
            let instructions = snapshot.format_restore_instructions(
                &snapshot.list_restored_directories(&archive.location, into.as_ref()),
                file_sinks,
            );
            (
                json!(snapshot),
                format!("{} from {} is verified\n{instructions}", snapshot.name, snapshot.created_at),
            )
        }
        Action::Prune { archive, ids, running } => {
            let report = open_archive(archive)?.prune_snapshots(ids, running).await?;
            let lines = ids.iter().map(|id| describe_prune_outcome(id, &report));
            let lines: Vec<_> = lines.chain(["no unreferenced objects remain".to_owned()]).collect();
            (json!(report), lines.join("\n"))
        }
    };
    if let Some(file) = &arguments.report {
        write_report(file, &json)?;
    }
    Ok(arguments.output.print(&json, || text)?)
}

fn write_report(file: &Path, report: &serde_json::Value) -> Result<()> {
    Ok(std::fs::write(file, encode_message(report)?)?)
}

/// Returns the engine whose snapshot strategy a subcommand implements.
fn find_engine(is_strategy: fn(&SnapshotStrategy) -> bool) -> Result<EngineKind> {
    EngineKind::find(|engine| is_strategy(&engine.snapshot_strategy()))
        .context("no engine takes its snapshots with this subcommand")
}

/// Resolves a relative local path.
fn parse_file_sink(argument: &str) -> Result<FileSink> {
    let sink: FileSink = argument.parse().map_err(anyhow::Error::msg)?;
    Ok(FileSink { path: Location::from_argument(&sink.path)?.to_string(), ..sink })
}

fn describe_new_snapshot(snapshot: SnapshotReport) -> (serde_json::Value, String) {
    let [size, copied_size] =
        [snapshot.total_bytes, snapshot.copied_bytes].map(|bytes| ByteSize(bytes).format_rounded());
    (
        json!(snapshot),
        format!(
            "{} is complete: {} files, {size}, of which {copied_size} are new",
            snapshot.id, snapshot.file_count
        ),
    )
}

fn describe_prune_outcome(id: &str, outcome: &PruneOutcome) -> String {
    match (outcome.kept.get(id), outcome.foreign.get(id)) {
        (Some(reason), _) => format!("{id} is kept: {reason}"),
        (_, Some(count)) => format!("{id} still contains {count} objects that are not part of a snapshot"),
        _ if outcome.missing.contains(id) => format!("{id} does not exist"),
        _ => format!("{id} is deleted"),
    }
}

fn format_snapshot_table(snapshots: &[SnapshotReport]) -> String {
    let format_row = |snapshot: &SnapshotReport| {
        let taken_at = snapshot.created_at.strftime("%FT%TZ").to_string();
        [
            taken_at,
            snapshot.name.clone(),
            snapshot.engine.to_string(),
            ByteSize(snapshot.total_bytes).format_rounded(),
            snapshot.id.clone(),
        ]
    };
    output::format_table(["TAKEN", "NAME", "ENGINE", "SIZE", "ID"], snapshots.iter().map(format_row))
}
