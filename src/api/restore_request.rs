//! The fields of a StateRestore that apply only to a requested restore from a snapshot.

use std::{fmt, str::FromStr};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{location::build_location_rule, store_access::build_object_name_rule};

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("!(has(self.name) && has(self.before))").message("set name or before, not both"))]
#[x_kube(validation = Rule::new("!has(self.checkpointLocation) || has(self.acceptRewind) && self.acceptRewind")
    .message("must be true: Spark will write the output since the snapshot again. A file sink skips batch ids that it has seen, so give each one a new path in fileSinks")
    .field_path(".acceptRewind"))]
#[x_kube(validation = Rule::new("!has(self.fileSinks) || has(self.checkpointLocation)")
    .message("is for Spark, and needs checkpointLocation")
    .field_path(".fileSinks"))]
pub struct RestoreRequest {
    /// Selects a snapshot by its name or ID. By default, the newest snapshot is selected.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = build_object_name_rule())]
    pub name: Option<String>,
    /// Selects the newest snapshot that was taken before this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Time>,
    /// Specifies the archive that contains the snapshot, which lets you move a job. The default is the job's own
    /// archive.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    #[x_kube(validation = build_location_rule())]
    pub archive: Option<String>,
    /// Specifies a new, empty directory below `checkpoints.location` to restore into, for Spark. Write the URI
    /// exactly as the job will write it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    #[x_kube(validation = build_location_rule())]
    pub checkpoint_location: Option<String>,
    /// Confirms, for Spark, that the sinks may receive the output since the snapshot a second time.
    #[serde(default)]
    pub accept_rewind: bool,
    /// Specifies a new path for each file sink, for Spark. The restore writes the sink's metadata log to that path.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub file_sinks: Vec<FileSink>,
    /// Specifies how many nodes prefetch the snapshot. The default is the number of nodes that the job ran on.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 256))]
    pub nodes: Option<i32>,
}

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct FileSink {
    /// Names the query's directory in the snapshot. The field is required if the snapshot has several queries.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern(r"^[A-Za-z0-9_-]+$"))]
    pub query: Option<String>,
    /// Specifies the new path of the sink, which must contain no output.
    #[schemars(length(max = 1024))]
    #[x_kube(validation = build_location_rule())]
    pub path: String,
}

impl FileSink {
    pub fn belongs_to(&self, query_name: &str) -> bool {
        self.query.as_ref().is_none_or(|query| query == query_name)
    }
}

/// Parses `[QUERY=]PATH`. A `=` after a `/` or `:` is part of the path.
impl FromStr for FileSink {
    type Err = &'static str;

    fn from_str(argument: &str) -> Result<Self, Self::Err> {
        let (query, path) = match argument.split_once('=') {
            Some((query, path)) if !query.contains(['/', ':']) => (Some(query), path),
            _ => (None, argument),
        };
        if query == Some("") || path.is_empty() {
            return Err("expected PATH or QUERY=PATH");
        }
        Ok(Self { query: query.map(str::to_owned), path: path.to_owned() })
    }
}

impl fmt::Display for FileSink {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.query {
            Some(query) => write!(formatter, "{query}={}", self.path),
            None => formatter.write_str(&self.path),
        }
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct SelectedSnapshot {
    /// Gives the name of the snapshot's directory in the archive.
    pub id: String,
    /// Gives the time of the snapshot. The snapshot contains no state from after this time.
    pub taken_at: Time,
    /// Gives the total size of the files that a restore reads.
    pub size: String,
    /// Lists the savepoints or checkpoint locations to start the job from.
    #[serde(rename = "folders")]
    pub directories: Vec<String>,
    /// Gives the number of nodes that prefetch the snapshot, if that many are available. The value is 0 for a
    /// snapshot without RocksDB files.
    pub nodes: i32,
    /// Describes the change to make in the job's manifest to start it from the snapshot.
    #[serde(rename = "change")]
    pub manifest_change: String,
}
