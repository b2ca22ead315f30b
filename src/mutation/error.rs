//! The reasons that a pod is not mutated.

#[derive(Debug, thiserror::Error)]
pub enum MutationError {
    #[error("not a valid pod: {0}")]
    Malformed(#[from] serde_path_to_error::Error<serde_json::Error>),
    #[error("{0}")]
    Unrecognized(&'static str),
    #[error("volume {0} conflicts with the name or the mount path of a statestore volume; rename or move it")]
    VolumeConflict(String),
    #[error("no node agent responds, so the pod could not mount its volume")]
    NoAgent,
}
