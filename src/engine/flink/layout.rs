//! The layout of Flink's checkpoints, `<job directory>/chk-<N>/_metadata`, and of its local state.

pub const METADATA_FILE: &str = "_metadata";
pub const SHARED_DIRECTORY: &str = "shared";

/// The name prefixes of the nested directories from a working directory down to a subtask's local recovery
/// state.
pub const LOCAL_STATE_PREFIXES: [&str; 5] = ["tm_", "localState", "aid_", "jid_", "vtx_"];

/// Parses N from the name of the innermost local state directory, `vtx_<vertex>_sti_<N>`.
pub fn parse_subtask_index(directory_name: &str) -> Option<u32> {
    directory_name.rsplit_once("_sti_")?.1.parse::<u16>().ok().map(u32::from)
}

/// Parses N from the directory name `chk-<N>`.
pub fn parse_checkpoint_number(directory_name: &str) -> Option<u64> {
    directory_name.strip_prefix("chk-")?.parse().ok()
}

/// Returns the parent of `checkpoint_directory`, or `None` if that directory is not named `chk-<N>`.
pub fn get_job_directory(checkpoint_directory: &str) -> Option<&str> {
    let (parent, name) = checkpoint_directory.trim_end_matches('/').rsplit_once('/')?;
    parse_checkpoint_number(name).map(|_| parent)
}
