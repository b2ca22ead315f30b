//! Spark's commit, offset and schema files, and its snapshot zips. No I/O.

use std::{
    collections::HashMap,
    io::{Cursor, Read},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

/// Enough for about 400,000 files.
const MAX_FILE_LIST_BYTES: u64 = 64 << 20;
const SHUFFLE_PARTITIONS: &str = "spark.sql.shuffle.partitions";

#[derive(Deserialize, Debug)]
#[serde(rename_all = "camelCase")]
pub struct Commit {
    /// By operator and partition, the id of each store's new version. Only in checkpoint format 2.
    state_unique_ids: Option<HashMap<u32, Vec<Vec<String>>>>,
}

impl Commit {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        parse_versioned_json(bytes, 3)
    }

    pub fn checkpoint_format(&self) -> i32 {
        if self.state_unique_ids.is_some() { 2 } else { 1 }
    }

    /// Returns the query's stateful operators in checkpoint format 2, and none in format 1.
    pub fn list_operator_ids(&self) -> impl Iterator<Item = u32> {
        self.state_unique_ids.iter().flat_map(HashMap::keys).copied()
    }

    pub fn has_store_id(&self, operator: u32, partition: u32, id: &str) -> bool {
        let ids = self.state_unique_ids.as_ref().and_then(|ids| ids.get(&operator)?.get(partition as usize));
        ids.is_some_and(|ids| ids.iter().any(|committed_id| committed_id == id))
    }
}

/// The files that a RocksDB snapshot stores outside its zip.
#[derive(Deserialize, Debug)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    pub sst_files: Vec<SnapshotFile>,
    #[serde(default)]
    pub log_files: Vec<SnapshotFile>,
}

#[derive(Deserialize, Debug)]
pub struct SnapshotFile {
    #[serde(rename = "dfsSstFileName", alias = "dfsLogFileName")]
    pub name: String,
    #[serde(rename = "sizeBytes")]
    pub size: u64,
}

impl Snapshot {
    pub fn parse(zip: &[u8]) -> Result<Self> {
        let mut archive = zip::ZipArchive::new(Cursor::new(zip))?;
        let mut file_list = Vec::new();
        let entry = archive.by_name("metadata").context("the zip has no entry named metadata")?;
        entry.take(MAX_FILE_LIST_BYTES + 1).read_to_end(&mut file_list)?;
        ensure!(file_list.len() as u64 <= MAX_FILE_LIST_BYTES, "the zip's file list is larger than 64 MiB");
        let snapshot: Self = parse_versioned_json(&file_list, 2)?;
        for file in snapshot.sst_files.iter().chain(&snapshot.log_files) {
            let has_safe_characters = file
                .name
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character));
            ensure!(
                has_safe_characters && file.name.starts_with(char::is_alphanumeric),
                "{:?} is not a valid file name",
                file.name
            );
            ensure!(file.size < 1 << 40, "{} has a recorded size of 1 TiB or more", file.name);
        }
        Ok(snapshot)
    }
}

/// Returns the number of state partitions that an offset log entry pins, if it pins one.
pub fn parse_partition_count(offsets: &[u8]) -> Result<Option<u32>> {
    // The version line is followed by the batch's metadata, and then by one line for each source.
    let line =
        str::from_utf8(offsets)?.lines().nth(1).context("the offset log entry has no metadata line")?;
    if line.is_empty() {
        return Ok(None);
    }
    let metadata: Value = serde_json::from_str(line)?;
    let parse = |count: &str| count.parse().with_context(|| format!("{SHUFFLE_PARTITIONS} is {count:?}"));
    metadata["conf"][SHUFFLE_PARTITIONS].as_str().map(parse).transpose()
}

/// Returns whether the key in a store's `schema` file holds no data: it has no field, or only fields of the
/// null type.
pub fn is_keyless_schema(schema: &[u8]) -> Result<bool> {
    // Java's `writeUTF` precedes each string with its length. Version 2 also counts the key's 64 KiB chunks.
    let ([0, 2, b'v', b'1', rest @ ..] | [0, 2, b'v', b'2', 0, 0, 0, 1, rest @ ..]) = schema else {
        return Ok(false);
    };
    let key =
        rest.split_first_chunk().and_then(|(length, rest)| rest.get(..u16::from_be_bytes(*length).into()));
    let key: Value = serde_json::from_slice(key.context("the key schema is truncated")?)?;
    Ok(key["fields"].as_array().is_some_and(|fields| fields.iter().all(|field| field["type"] == "void")))
}

fn parse_versioned_json<T: DeserializeOwned>(bytes: &[u8], max_version: u32) -> Result<T> {
    let (header, json) =
        str::from_utf8(bytes)?.split_once('\n').context("the file ends within its first line")?;
    let version: u32 = header
        .trim_end()
        .strip_prefix('v')
        .and_then(|number| number.parse().ok())
        .context("the file does not start with a version such as v1")?;
    ensure!(
        version <= max_version,
        "the file has version v{version}, and this statestore reads up to v{max_version}"
    );
    Ok(serde_json::from_str(json)?)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    fn build_zip(file: &str) -> Vec<u8> {
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        zip.start_file("metadata", zip::write::SimpleFileOptions::default()).unwrap();
        write!(zip, "v1\n{{\"sstFiles\":[{{\"dfsSstFileName\":\"{file}\",\"sizeBytes\":7}}]}}").unwrap();
        zip.finish().unwrap().into_inner()
    }

    #[test]
    fn snapshot_cannot_reference_file_outside_its_store() {
        for name in ["../other.sst", "/etc/passwd", "..", ""] {
            assert!(
                Snapshot::parse(&build_zip(name)).unwrap_err().to_string().contains("not a valid file name")
            );
        }
    }

    #[test]
    fn commit_with_unsupported_version_is_rejected() {
        assert!(Commit::parse(b"v4\n{}").unwrap_err().to_string().contains("v4"));
        assert!(Commit::parse(b"").unwrap_err().to_string().contains("first line"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

        #[test]
        fn corrupt_zip_is_rejected_or_parsed_correctly(index in any::<Index>(), byte in any::<u8>(), is_truncated in any::<bool>()) {
            let mut zip = build_zip("000001-a.sst");
            let index = index.index(zip.len());
            if is_truncated { zip.truncate(index) } else { zip[index] = byte }
            if let Ok(snapshot) = Snapshot::parse(&zip) {
                prop_assert_eq!((snapshot.sst_files[0].name.as_str(), snapshot.sst_files[0].size), ("000001-a.sst", 7));
            }
        }
    }
}
