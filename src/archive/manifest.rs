//! The file that makes a snapshot complete. Every later release must be able to read every manifest version.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{api::EngineKind, protocol::SnapshotReport};

pub const MANIFEST_VERSION: u32 = 1;

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub version: u32,
    pub name: String,
    pub engine: EngineKind,
    pub taken_at: Timestamp,
    /// The number of nodes that the job ran on.
    #[serde(rename = "nodes")]
    pub node_count: u16,
    pub has_rocksdb_files: bool,
    pub parts: Vec<Part>,
    /// Absent in the manifests of release 0.1.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub marker: Option<MarkerVersion>,
}

/// The snapshot's marker as the store listed it. Copying the archive elsewhere changes the ETag or the time.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct MarkerVersion {
    pub e_tag: Option<String>,
    pub modified_ms: i64,
    /// Whether the ETag was the content's MD5 digest, as in S3 without SSE-KMS.
    pub is_md5: bool,
}

/// A savepoint, or one query's batch.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Part {
    /// The name of the part's directory in the snapshot's directory.
    #[serde(rename = "folder")]
    pub directory: String,
    /// For a query, the checkpoint directory that the part was copied from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    pub checkpoint: i64,
    pub files: Vec<File>,
}

#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct File {
    /// Relative to the part's directory.
    pub path: String,
    pub size: u64,
    /// Whether the file is stored in the pool instead, under the last segment of `path`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pooled: bool,
    /// The ETag of the object in the archive, which may differ from that of its source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub e_tag: Option<String>,
    /// CRC-64/NVME in hexadecimal. Absent if the content did not pass through statestore.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub crc64: Option<String>,
}

impl File {
    /// Returns `None` if the file is not pooled.
    pub fn get_pool_name(&self) -> Option<&str> {
        self.path.rsplit('/').next().filter(|_| self.pooled)
    }
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let manifest = serde_json::from_slice::<Self>(bytes);
        // A later version may have other fields.
        let version = match &manifest {
            Ok(manifest) => manifest.version,
            Err(_) => {
                serde_json::from_slice::<Versioned>(bytes)
                    .context("invalid JSON in the snapshot manifest")?
                    .version
            }
        };
        ensure!(
            version <= MANIFEST_VERSION,
            "the manifest version is {version}, and this release reads versions up to {MANIFEST_VERSION}"
        );
        manifest.context("invalid JSON in the snapshot manifest")
    }

    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.parts.iter().flat_map(|part| &part.files)
    }

    pub fn to_report(&self, id: &str) -> SnapshotReport {
        SnapshotReport {
            id: id.to_owned(),
            name: self.name.clone(),
            engine: self.engine,
            created_at: self.taken_at,
            node_count: self.node_count,
            has_rocksdb_files: self.has_rocksdb_files,
            parts: self.parts.iter().map(|part| (part.directory.clone(), part.checkpoint)).collect(),
            file_count: self.files().count() as u64,
            total_bytes: self.files().map(|file| file.size).fold(0, u64::saturating_add),
            copied_bytes: 0,
        }
    }
}
