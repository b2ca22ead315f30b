//! Derives a location's revision from the JobManager's checkpoint statistics. No I/O.

use serde::Deserialize;

#[derive(Deserialize, Default)]
pub struct CheckpointStatistics {
    id: Option<i64>,
    /// In bytes: all of the state, and the part that this checkpoint uploaded.
    state_size: Option<i64>,
    checkpointed_size: Option<i64>,
}

impl CheckpointStatistics {
    pub fn get_state_bytes(&self) -> u64 {
        self.state_size.and_then(|size| size.try_into().ok()).unwrap_or(0)
    }

    /// An idle job keeps taking incremental checkpoints, with the same SSTs and the same sizes. They share one
    /// revision. A full checkpoint and a restore give files new URIs whatever the sizes are.
    pub fn compute_revision(&self, restored_at_ms: Option<i64>) -> Option<String> {
        let (id, state_size, checkpointed_size) = (self.id?, self.state_size?, self.checkpointed_size?);
        let full_checkpoint_id = if checkpointed_size < state_size { 0 } else { id };
        Some(format!("{state_size}/{checkpointed_size}/{full_checkpoint_id}/{}", restored_at_ms.unwrap_or(0)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn get_revision(id: i64, state_size: i64, checkpointed_size: i64, restored_at_ms: Option<i64>) -> String {
        let json = json!({"id": id, "state_size": state_size, "checkpointed_size": checkpointed_size});
        CheckpointStatistics::deserialize(json).unwrap().compute_revision(restored_at_ms).unwrap()
    }

    #[test]
    fn revision_changes_unless_an_incremental_checkpoint_repeats_the_last() {
        let idle = get_revision(7, 900, 20, None);
        assert_eq!(get_revision(8, 900, 20, None), idle);
        assert_ne!(get_revision(8, 950, 70, None), idle);
        assert_ne!(get_revision(8, 900, 20, Some(1)), idle);
        assert_ne!(get_revision(8, 900, 900, None), get_revision(7, 900, 900, None));
        assert_eq!(CheckpointStatistics::default().compute_revision(None), None);
    }
}
