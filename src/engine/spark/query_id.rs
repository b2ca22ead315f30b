//! Assigns a new id to a restored query. No I/O.
//!
//! Iceberg and Delta sinks skip a batch whose query id and batch id they have already committed. After
//! a rewind, such a batch holds other records.

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use uuid::{Builder, Uuid, Version};

/// The file that holds the id, relative to the query's checkpoint directory.
pub const METADATA_PATH: &str = "metadata";

/// Returns the `metadata` file of a restored query.
///
/// `restored` is the file that an earlier attempt at the same restore wrote, whose id is kept. Otherwise
/// the id is random: one derived from the snapshot and the target would repeat when the target is emptied
/// and restored again. The driver's hook recognizes a restored query by UUID version 8.
pub fn assign_query_id(original: &[u8], restored: Option<&[u8]>) -> Result<Vec<u8>> {
    let mut metadata: Map<String, Value> =
        serde_json::from_slice(original).context("the query's metadata is not a JSON object")?;
    let query_id = restored
        .and_then(parse_query_id)
        .filter(|id| id.get_version() == Some(Version::Custom) && Some(*id) != parse_query_id(original))
        .unwrap_or_else(|| Builder::from_custom_bytes(Uuid::new_v4().into_bytes()).into_uuid());
    metadata.insert("id".to_owned(), query_id.to_string().into());
    Ok(serde_json::to_vec(&metadata)?)
}

fn parse_query_id(metadata: &[u8]) -> Option<Uuid> {
    serde_json::from_slice::<Value>(metadata).ok()?.get("id")?.as_str()?.parse().ok()
}
