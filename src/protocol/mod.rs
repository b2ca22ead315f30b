//! Typed, versioned messages between the operator, agents, followers, hooks and archive Jobs.
//!
//! | Module | Sender | Receiver | Transport |
//! |---|---|---|---|
//! | `agent_command` | operator | agent, then follower | HTTP PUT, then a control file in the cache |
//! | `follower_arguments` | operator | follower and operator | command line, and an annotation of the Job |
//! | `follower_status` | follower | agent | `status.json` in the cache |
//! | `hook_status` | a worker's hook | agent | `hook.json` in the pod's directory |
//! | `node_report` | agent | operator | HTTP GET |
//! | `spark_driver`, `flink_job_manager` | a coordinator's hook | operator | HTTP GET |
//! | `route_table` | operator | a coordinator's hook | HTTP PUT |
//! | `archive_report` | archive Job | operator | the container's termination message |
//!
//! The components are upgraded at different times, so every JSON key, file name and URL path here is stable.

mod agent_command;
mod archive_report;
mod assignment;
pub mod flink_job_manager;
mod follower_arguments;
mod follower_status;
mod hook_status;
pub mod http;
mod node_report;
mod partition_subset;
pub mod route_table;
pub mod spark_driver;
mod status_format;
mod version;

pub use self::{
    agent_command::{AgentCommand, Announcement, COMMAND_ROUTE, ControlFile, MAX_COMMAND_BYTES},
    archive_report::{PruneReport, SnapshotReport},
    assignment::Assignment,
    follower_arguments::FollowerArguments,
    follower_status::{FollowerStatus, hash_directories},
    hook_status::{ActivityPeriod, HookStatus},
    node_report::{DiskReport, JobReport, NodeReport, REPORT_PATH},
    partition_subset::PartitionSubset,
    status_format::{compute_percent, format_name_list},
    version::{DecodeError, Versioned, decode_message, encode_message},
};
