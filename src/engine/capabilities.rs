//! The constant properties of an engine.

/// The properties of an engine that depend on no pod and no profile.
pub struct EngineCapabilities {
    /// The environment variable with extra options for a worker's JVM.
    pub worker_options_variable: &'static str,
    /// The environment variable with extra options for a coordinator's JVM.
    pub coordinator_options_variable: &'static str,
    /// The environment variable that, if `true`, stops the image from preloading its bundled jemalloc.
    pub disable_jemalloc_variable: Option<&'static str>,
    /// Whether a job can have several coordinator pods, of which one leads.
    pub has_standby_coordinators: bool,
    /// Whether the user names the directories below `checkpoints.location`. Otherwise they are generated ids.
    pub has_user_named_checkpoint_directories: bool,
    /// `None` if a worker's directories do not show which subtasks it runs.
    pub local_state_layout: Option<LocalStateLayout>,
    /// The kind of the custom resource with which the engine's operators define a job.
    pub application_kind: &'static str,
    /// Shell patterns for the files that a worker reads when it starts.
    pub startup_file_patterns: &'static str,
    /// The engine's term for its coordinator, for use in messages.
    pub coordinator_name: &'static str,
    /// Explains why `Engine::detect_member` rejected a pod.
    pub unrecognized_pod_message: &'static str,
    /// Explains what the operator needs in order to query the coordinator.
    pub unreachable_coordinator_hint: &'static str,
    /// Explains how to make a job survive the loss of its coordinator.
    pub unprotected_coordinator_hint: &'static str,
}

/// The directories in which a worker keeps each subtask's state for local recovery.
pub struct LocalStateLayout {
    /// For each directory level below the working directory, the prefix of the directory names.
    pub directory_prefixes: &'static [&'static str],
    /// Parses the name of a directory of the last level.
    pub parse_subtask_index: fn(&str) -> Option<u32>,
}
