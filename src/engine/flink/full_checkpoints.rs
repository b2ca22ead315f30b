//! Detects jobs whose checkpoints upload all of their state every time.

use serde::Deserialize;

pub const ADVICE: &str = "every checkpoint uploads all of its state, so it gets no standby; set `rocksdb.incremental: true` \
                          in the profile, once no bucket rule expires objects below checkpoints.location";
/// The first incremental checkpoint is full too, and so is a savepoint.
const MIN_CHECKPOINT_COUNT: u64 = 3;
/// A job without keyed state reuses no file under either setting.
const MIN_STATE_BYTES: i64 = 1 << 20;

/// The statistics in the response to `GET /jobs/<id>/checkpoints`.
#[derive(Deserialize, Default)]
#[serde(default)]
pub struct CheckpointHistory {
    counts: Counts,
    summary: Summary,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Counts {
    completed: u64,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Summary {
    state_size: Distribution,
    checkpointed_size: Distribution,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Distribution {
    avg: i64,
}

impl CheckpointHistory {
    /// Returns whether no checkpoint has reused a file, or `None` while there are too few to tell. The
    /// configuration alone cannot tell, because a job's code can enable incremental checkpoints.
    pub fn has_only_full_checkpoints(&self) -> Option<bool> {
        let (state_bytes, uploaded_bytes) = (self.summary.state_size.avg, self.summary.checkpointed_size.avg);
        if uploaded_bytes < state_bytes {
            return Some(false);
        }
        (self.counts.completed >= MIN_CHECKPOINT_COUNT).then_some(state_bytes >= MIN_STATE_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn checkpoints_are_full_once_several_have_reused_no_file() {
        for (completed, state_bytes, uploaded_bytes, expected) in [
            (3, 5 << 20, 5 << 20, Some(true)),
            (2, 5 << 20, 5 << 20, None),
            (2, 5 << 20, 4 << 20, Some(false)),
            (9, 4096, 4096, Some(false)),
        ] {
            let summary = json!({"state_size": {"avg": state_bytes, "p50": "NaN"}, "checkpointed_size": {"avg": uploaded_bytes}});
            let response = json!({"counts": {"completed": completed}, "summary": summary});
            let history: CheckpointHistory = serde_json::from_value(response).unwrap();
            assert_eq!(history.has_only_full_checkpoints(), expected, "{completed} {uploaded_bytes}");
        }
    }
}
