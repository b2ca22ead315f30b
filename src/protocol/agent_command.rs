//! Commands from the operator to a follower. The operator sends one to the node's agent with an HTTP PUT.
//! The agent writes it to a control file in the job's cache directory, which the follower polls.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    assignment::Assignment,
    version::{DecodeError, decode_message, encode_message},
};

/// The agent's route for commands. `file` is the name of a `ControlFile`.
pub const COMMAND_ROUTE: &str = "/caches/{namespace}/{profile}/{job}/{file}";
/// The size limit of a request body and a control file. It fits 20,000 directories of 400 characters.
pub const MAX_COMMAND_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum AgentCommand {
    /// A restore is imminent or in progress, so the follower suspends its bandwidth limit.
    Unthrottle,
    /// The directories of the partitions to cache. Sent until the follower reports their hash.
    AssignPartitions(BTreeSet<String>),
    /// The directories of the partitions that a worker on the node is about to load.
    ExpectPartitions(BTreeSet<String>),
    /// Sent in every reconcile.
    Announce(Announcement),
}

/// Tells a job's followers of new checkpoints, so that they need not poll the store.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase", default)]
pub struct Announcement {
    /// The job's followers share one request rate.
    pub follower_count: u16,
    /// By checkpoint location, an opaque value that changes when the job commits new state there.
    pub revisions: BTreeMap<String, String>,
    /// The disk space that workers on the follower's node have reserved and do not use yet.
    #[serde(skip_serializing_if = "is_zero")]
    pub reserved_bytes: u64,
}

fn is_zero(value: &u64) -> bool {
    *value == 0
}

#[derive(Serialize, Deserialize)]
struct AssignmentMessage {
    partitions: Assignment,
}

/// The file in the cache directory that holds the latest command of one kind.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::IntoStaticStr)]
pub enum ControlFile {
    #[strum(serialize = "hurry")]
    Unthrottle,
    #[strum(serialize = "assignment.json")]
    Assignment,
    #[strum(serialize = "expected.json")]
    ExpectedPartitions,
    #[strum(serialize = "announcement.json")]
    Announcement,
}

impl ControlFile {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

impl AgentCommand {
    pub fn get_control_file(&self) -> ControlFile {
        match self {
            Self::Unthrottle => ControlFile::Unthrottle,
            Self::AssignPartitions(_) => ControlFile::Assignment,
            Self::ExpectPartitions(_) => ControlFile::ExpectedPartitions,
            Self::Announce(_) => ControlFile::Announcement,
        }
    }

    /// Returns the URL path that matches `COMMAND_ROUTE`.
    pub fn build_path(&self, namespace: &str, profile: &str, job: &str) -> String {
        format!("/caches/{namespace}/{profile}/{job}/{}", self.get_control_file().as_str())
    }

    /// Returns the request body, which is also the content of the control file.
    ///
    /// A JSON array cannot hold a `version` key, so it is always version 1. To change such a command
    /// incompatibly, give it a new `ControlFile`.
    pub fn encode_body(&self) -> serde_json::Result<String> {
        match self {
            Self::Unthrottle => Ok(String::new()),
            Self::AssignPartitions(directories) => {
                encode_message(&AssignmentMessage { partitions: Assignment(directories.clone()) })
            }
            Self::ExpectPartitions(directories) => serde_json::to_string(directories),
            Self::Announce(announcement) => encode_message(announcement),
        }
    }

    pub fn decode_body(file: ControlFile, body: &[u8]) -> Result<Self, DecodeError> {
        Ok(match file {
            ControlFile::Unthrottle => Self::Unthrottle,
            ControlFile::Assignment => {
                Self::AssignPartitions(decode_message::<AssignmentMessage>(body)?.partitions.0)
            }
            ControlFile::ExpectedPartitions => Self::ExpectPartitions(serde_json::from_slice(body)?),
            ControlFile::Announcement => Self::Announce(decode_message(body)?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_announcement() -> AgentCommand {
        let revisions = [("s3://b/q".into(), "7".into())].into();
        AgentCommand::Announce(Announcement { follower_count: 2, revisions, reserved_bytes: 0 })
    }

    #[test]
    fn commands_keep_their_paths_and_bodies() {
        let announcement_body = r#"{"version":1,"followerCount":2,"revisions":{"s3://b/q":"7"}}"#;
        let assignment_body = r#"{"version":1,"partitions":{"s3://b/":["0"]}}"#;
        for (command, file, body) in [
            (AgentCommand::Unthrottle, "hurry", ""),
            (AgentCommand::AssignPartitions(["s3://b/0".into()].into()), "assignment.json", assignment_body),
            (AgentCommand::ExpectPartitions(["s3://b/0".into()].into()), "expected.json", r#"["s3://b/0"]"#),
            (build_announcement(), "announcement.json", announcement_body),
        ] {
            assert_eq!(
                command.build_path("shop", "orders", "web"),
                format!("/caches/shop/orders/web/{file}")
            );
            assert_eq!(command.encode_body().unwrap(), body);
            assert_eq!(AgentCommand::decode_body(file.parse().unwrap(), body.as_bytes()).unwrap(), command);
        }
    }

    #[test]
    fn bodies_from_an_unversioned_operator_are_accepted() {
        let decode = |file, body: &str| AgentCommand::decode_body(file, body.as_bytes()).unwrap();
        assert_eq!(decode(ControlFile::Unthrottle, "null"), AgentCommand::Unthrottle);
        let body = r#"{"followerCount":2,"revisions":{"s3://b/q":"7"}}"#;
        assert_eq!(decode(ControlFile::Announcement, body), build_announcement());
    }

    #[test]
    fn unknown_file_and_invalid_body_are_rejected() {
        assert!("status.json".parse::<ControlFile>().is_err());
        let result = AgentCommand::decode_body(ControlFile::Assignment, b"{}");
        assert!(matches!(result, Err(DecodeError::InvalidJson(_))));
        let result = AgentCommand::decode_body(ControlFile::Announcement, br#"{"version":2}"#);
        assert!(matches!(result, Err(DecodeError::UnsupportedVersion(2))));
    }
}
