//! `statestore inspect`.

use std::collections::BTreeMap;

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use super::output::Format;
use crate::{
    api::{ByteSize, EngineKind},
    engine::{CheckpointLocator, CheckpointOrder, Extent, FileKind, StateFile},
    store::{Location, Stores},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A URL or path of a Flink _metadata, checkpoint, savepoint or job directory, or of a Spark
    /// checkpoint directory or a parent of several
    location: String,
    #[arg(short, long, value_enum, default_value_t = Format::Table)]
    output: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Listing<'a> {
    checkpoints: Vec<Summary>,
    total_size: u64,
    files: Vec<Object<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Summary {
    engine: EngineKind,
    metadata: String,
    format_version: i32,
    /// For Spark, the batch.
    checkpoint: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "notPrefetchedBecause")]
    unsupported_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Object<'a> {
    uri: &'a str,
    size: u64,
    /// False if the checkpoint records only a lower bound, and the store did not return the object's size.
    size_is_exact: bool,
    kind: FileKind,
    operator: &'a str,
    subtask: u32,
}

pub async fn run(arguments: &Arguments) -> Result<()> {
    let (location, stores) = (Location::from_argument(&arguments.location)?, Stores::default());
    let mut checkpoints =
        CheckpointLocator::new(location, CheckpointOrder::HighestNumber).find_newest(&stores, None).await?;
    for checkpoint in &mut checkpoints {
        checkpoint.restore_set.files = merge_segments(std::mem::take(&mut checkpoint.restore_set.files));
        checkpoint.fetch_exact_sizes(&stores).await?;
    }

    let files = checkpoints.iter().flat_map(|checkpoint| &checkpoint.restore_set.files).map(|file| Object {
        uri: &file.uri,
        size: file.extent.size(),
        size_is_exact: matches!(file.extent, Extent::Whole(_)),
        kind: file.kind,
        operator: &file.operator,
        subtask: file.subtask,
    });
    let summaries = checkpoints.iter().map(|checkpoint| Summary {
        engine: checkpoint.engine,
        metadata: checkpoint.metadata.to_string(),
        format_version: checkpoint.restore_set.format_version,
        checkpoint: checkpoint.restore_set.checkpoint_id,
        unsupported_reason: checkpoint.unsupported_reason,
    });
    let listing = Listing {
        checkpoints: summaries.collect(),
        total_size: files.clone().map(|file| file.size).sum(),
        files: files.collect(),
    };
    arguments.output.print(&listing, || format_listing(&listing))
}

/// Returns one entry per object, sorted by URI. An object that holds several files takes the kind of the first.
fn merge_segments(files: Vec<StateFile>) -> Vec<StateFile> {
    let mut objects = BTreeMap::new();
    for file in files {
        let (is_segment, end) = (matches!(file.extent, Extent::Segment { .. }), file.extent.range().end);
        let object = objects.entry(file.uri.clone()).or_insert(file);
        if is_segment {
            object.extent = Extent::AtLeast(end.max(object.extent.range().end));
        }
    }
    objects.into_values().collect()
}

fn format_listing(listing: &Listing) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["SIZE", "KIND", "OPERATOR", "SUBTASK", "URI"]);
    for file in &listing.files {
        table.add_row([
            ByteSize(file.size).format_rounded() + if file.size_is_exact { "" } else { "+" },
            serde_json::json!(file.kind).as_str().unwrap_or_default().to_owned(),
            file.operator.chars().take(12).collect::<String>().replace(char::is_control, "?"),
            file.subtask.to_string(),
            // A URI from a checkpoint must not inject escape sequences into the terminal.
            file.uri.replace(char::is_control, "?"),
        ]);
    }
    table.column_iter_mut().take(1).for_each(|sizes| sizes.set_cell_alignment(CellAlignment::Right));
    let mut lines = vec![table.trim_fmt(), String::new()];
    for Summary { engine, metadata, format_version, checkpoint, unsupported_reason } in &listing.checkpoints {
        lines.push(format!("{engine} checkpoint {checkpoint} at {metadata} (format {format_version})"));
        lines.extend(unsupported_reason.map(|reason| format!("  not prefetched: {reason}")));
    }
    lines.push(format!("{} objects, {}", listing.files.len(), ByteSize(listing.total_size).format_rounded()));
    lines.join("\n")
}
