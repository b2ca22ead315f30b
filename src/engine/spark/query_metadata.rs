//! The files that a driver reads to resume from a batch, other than those of the state stores.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::Value;

use super::layout::{COMMITS, OFFSETS, STATE};
use crate::store::{Location, StoreError, Stores};

const OPERATOR_METADATA: &str = "/_metadata/v2/";

/// Returns the size of each file that the driver needs for `batch`, by path relative to `query`.
pub async fn list_files(stores: &Stores, query: &Location, batch: i64) -> Result<BTreeMap<String, u64>> {
    let (root, state) = (stores.list_directory(query), query.child(STATE));
    let (root, state) = futures::try_join!(root, stores.list_directory(&state))?;
    let mut directories: Vec<_> = root.directories.into_iter().filter(|name| name != STATE).collect();
    for operator in state.directories {
        // Spark stores the schemas in partition 0.
        let names = stores.list_directory(&state.location.child(&operator)).await?.directories.into_iter();
        let names = names.filter(|name| name == "0" || name.starts_with('_'));
        directories.extend(names.map(|name| format!("{STATE}/{operator}/{name}")));
    }
    let list_sizes = async |directory: &String| {
        let files = stores.list_recursively(&query.join_path(directory)).await?.into_iter();
        anyhow::Ok(files.map(|(path, file)| (format!("{directory}/{path}"), file.size)).collect::<Vec<_>>())
    };
    let mut files: BTreeMap<_, _> =
        try_join_all(directories.iter().map(list_sizes)).await?.into_iter().flatten().collect();
    files.extend(root.files.into_iter().map(|(name, file)| (name, file.size)));
    retain_required_files(&mut files, batch);
    for path in ["metadata".to_owned(), format!("{OFFSETS}/{batch}"), format!("{COMMITS}/{batch}")] {
        ensure!(files.contains_key(&path), StoreError::new_not_found(format!("{query} has no {path}")));
    }
    Ok(files)
}

fn retain_required_files(files: &mut BTreeMap<String, u64>, batch: i64) {
    let parse_id = |path: &str| path.rsplit('/').next()?.parse::<i64>().ok();
    // The driver also reads the offset log entry that precedes `batch`. With asynchronous progress tracking,
    // its id can be much lower.
    let offset_ids = files.keys().filter(|path| path.starts_with(OFFSETS)).filter_map(|path| parse_id(path));
    let previous_batch = offset_ids.filter(|id| *id < batch).max().unwrap_or(batch);
    files.retain(|path, size| match path.split('/').next().unwrap_or_default() {
        // S3A marks each directory with an empty object, which a listing shows as a file.
        _ if *size == 0 => false,
        // Temporary files, and Hadoop's checksum files.
        _ if path.starts_with('.') || path.contains("/.") => false,
        OFFSETS | COMMITS if parse_id(path).is_some() => {
            parse_id(path).is_some_and(|id| id == previous_batch || id == batch)
        }
        STATE if path.contains(OPERATOR_METADATA) => parse_id(path).is_none_or(|id| id <= batch),
        STATE => path.contains("/_"),
        _ => true,
    });
}

/// Returns whether the file at `path` references other files by absolute path, as the operator metadata of
/// `transformWithState` references its schemas.
pub fn has_absolute_paths(path: &str) -> bool {
    path.contains(OPERATOR_METADATA) && path.ends_with(|character: char| character.is_ascii_digit())
}

/// Returns the `content` of an operator metadata file, with its schema paths moved to the directory `query`.
pub fn rewrite_paths(content: &[u8], query: &Location) -> Result<Vec<u8>> {
    let (version, json) =
        str::from_utf8(content)?.split_once('\n').context("the operator metadata has no version line")?;
    let mut metadata: Value = serde_json::from_str(json)?;
    let stores = metadata.get_mut("stateStoreInfo").and_then(Value::as_array_mut).into_iter().flatten();
    for path in stores.filter_map(|store| store.get_mut("stateSchemaFilePaths")?.as_array_mut()).flatten() {
        // Keeps the suffix `OPERATOR/_stateSchema/STORE/FILE`, whatever the names of the store and the old
        // directory.
        let relative_path =
            path.as_str().and_then(|path| path.rsplit_once("/_stateSchema/")).and_then(|(operator, file)| {
                Some(format!("{STATE}/{}/_stateSchema/{file}", operator.rsplit('/').next()?))
            });
        if let Some(relative_path) = relative_path {
            *path = format!("{query}/{relative_path}").into();
        }
    }
    Ok(format!("{version}\n{metadata}").into_bytes())
}
