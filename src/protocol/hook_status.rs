//! The status that a worker's hook writes to `hook.json` in its pod's directory.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct HookStatus {
    #[serde(rename = "jemalloc")]
    pub uses_jemalloc: bool,
    /// The periods in which the hook handled files, oldest first.
    pub periods: Vec<ActivityPeriod>,
    #[serde(rename = "problem")]
    pub error: Option<String>,
}

/// The hook writes this as a JSON array, so the field order is part of the format.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ActivityPeriod {
    pub last_file_at_ms: i64,
    /// The size of the files that were already cached.
    pub linked_bytes: u64,
    /// The size of the files that the follower fetched while the hook waited.
    pub awaited_bytes: u64,
    /// The size of the files that the engine downloaded itself.
    pub missed_bytes: u64,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::decode_message;

    /// The hook's unit tests assert that it writes this file.
    const FIXTURE: &[u8] = include_bytes!("../../tests/fixtures/protocol/hook.json");

    #[test]
    fn status_that_the_hook_writes_is_decoded() {
        let build_period = |last_file_at_ms, linked_bytes, awaited_bytes, missed_bytes| ActivityPeriod {
            last_file_at_ms,
            linked_bytes,
            awaited_bytes,
            missed_bytes,
        };
        let expected = HookStatus {
            uses_jemalloc: true,
            periods: vec![
                build_period(1_767_225_601_000, 5_000_000_000, 2048, 0),
                build_period(1_767_225_607_000, 0, 0, 512),
            ],
            error: Some("could not use the cache: \"café\"\nat C:\\".to_owned()),
        };
        assert_eq!(decode_message::<HookStatus>(FIXTURE).unwrap(), expected);
    }
}
