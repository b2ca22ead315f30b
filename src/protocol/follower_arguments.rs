//! The arguments of a follower Job. The follower receives the assignment through `AgentCommand::AssignPartitions`,
//! and the others on its command line. The operator also stores them as JSON in an annotation of the Job, from
//! which later reconciles read them.

use serde::{Deserialize, Serialize};

use super::assignment::Assignment;
use crate::api::{
    ByteSize,
    names::{CACHE_DIRECTORY, STATE_MOUNT},
};

/// With `serde::de::IgnoredAny` as `A`, decoding skips the assignment, which may have thousands of entries.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct FollowerArguments<A = Assignment> {
    /// The directories of the running job's checkpoints. Empty if the follower only serves a requested restore.
    pub checkpoint_directories: Vec<String>,
    /// The savepoints in which those checkpoints may have SSTs.
    pub claimed_savepoints: Vec<String>,
    /// The directories of a requested restore, which are cached in full.
    pub restore_directories: Vec<String>,
    /// The directories of the partitions to keep. `None` keeps all of the state.
    pub assignment: Option<A>,
    /// In bytes per second. With `None`, the follower adapts the limit to its share of the state.
    pub bandwidth: Option<ByteSize>,
    pub max_size: Option<ByteSize>,
    /// The percentage of the disk to leave free.
    pub headroom_percent: u8,
    /// The follower exits when the checkpoints have been unreadable for this long.
    pub unreadable_timeout_seconds: u32,
}

impl<A> FollowerArguments<A> {
    /// Whether the follower replicates the running job's state, as opposed to serving only a requested restore.
    pub fn is_standby(&self) -> bool {
        !self.checkpoint_directories.is_empty() || self.restore_directories.is_empty()
    }

    /// Returns the arguments for the `statestore` binary.
    pub fn to_command_line(&self) -> Vec<String> {
        let mut args = Vec::from(["prefetch", "--follow", "--rocksdb-only", "--any-user"].map(str::to_owned));
        args.push(format!("--into={STATE_MOUNT}/{CACHE_DIRECTORY}"));
        args.push(format!("--keep-free={}", self.headroom_percent));
        args.push(format!("--give-up-after={}", self.unreadable_timeout_seconds));
        args.push(
            self.bandwidth.map_or("--adaptive-bandwidth".to_owned(), |size| format!("--bandwidth={size}")),
        );
        args.extend(self.max_size.map(|size| format!("--max-size={size}")));
        if self.assignment.is_some() {
            args.extend(["--on-demand", "--await-assignment"].map(str::to_owned));
        }
        args.extend(self.claimed_savepoints.iter().map(|uri| format!("--claimed-savepoint={uri}")));
        args.extend(self.restore_directories.iter().map(|directory| format!("--also={directory}")));
        args.extend(self.checkpoint_directories.iter().cloned());
        args
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::protocol::{decode_message, encode_message};

    fn build_arguments(assignment: Option<BTreeSet<String>>) -> FollowerArguments {
        FollowerArguments {
            checkpoint_directories: vec!["s3://b/q".into()],
            claimed_savepoints: vec!["s3://b/savepoint".into()],
            restore_directories: vec!["s3://b/snapshot".into()],
            assignment: assignment.map(Assignment),
            bandwidth: Some(ByteSize::mebibytes(100)),
            max_size: Some(ByteSize::mebibytes(2048)),
            headroom_percent: 15,
            unreadable_timeout_seconds: 300,
        }
    }

    #[test]
    fn command_line_has_every_argument_except_the_assignment() {
        let command_line = build_arguments(Some(["s3://b/q/state/0/1".into()].into())).to_command_line();
        let expected = "prefetch --follow --rocksdb-only --any-user --into=/statestore/cache --keep-free=15 \
            --give-up-after=300 --bandwidth=100Mi --max-size=2Gi --on-demand --await-assignment \
            --claimed-savepoint=s3://b/savepoint --also=s3://b/snapshot s3://b/q";
        assert_eq!(command_line.join(" "), expected);
    }

    #[test]
    fn absent_empty_and_irregular_assignments_survive_encoding() {
        let directories = ["s3://b/q/state/0/1", "s3://b/q/state/0/10", "s3://b/$q/", "no-slash"];
        for assignment in [None, Some(BTreeSet::new()), Some(directories.map(String::from).into())] {
            let arguments = build_arguments(assignment);
            let json = encode_message(&arguments).unwrap();
            assert_eq!(decode_message::<FollowerArguments>(json.as_bytes()).unwrap(), arguments);
        }
    }

    #[test]
    fn assignment_of_20000_partitions_fits_in_an_annotation() {
        let format_directory = |index| {
            format!("s3a://bucket/checkpoints/orders/query-{}/state/0/{}", index / 2000, index % 2000)
        };
        let arguments = build_arguments(Some((0..20_000).map(format_directory).collect()));
        assert!(encode_message(&arguments).unwrap().len() < 256 << 10);
    }

    #[test]
    fn follower_with_only_restore_directories_is_not_a_standby() {
        let arguments = build_arguments(None);
        assert!(arguments.is_standby());
        assert!(!FollowerArguments { checkpoint_directories: Vec::new(), ..arguments }.is_standby());
    }
}
