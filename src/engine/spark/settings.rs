//! Translates a profile into Spark settings. Executors inherit the driver's settings.

use k8s_openapi::api::core::v1::{Container, PodSpec};

use super::{
    pod_detection,
    rocksdb::{self, CHANGELOG_KEY, STATE_STORE_PREFIX, build_bounded_memory_settings, is_executor_only},
};
use crate::{
    api::{
        MIN_HEADROOM, MemoryPart, ProfileSpec, Recovery, STATE_HEAP_PART,
        names::{JOB_LABEL, PROFILE_LABEL},
    },
    engine::{
        ConfigureInput, EngineMutation, LargerHeap, Role, Setting, Version, budget::MemoryBudget,
        notation::parse_memory_size, pod::WorkerSpread, tuning::format_hook_settings, user_disk,
    },
};

const ROCKSDB_PROVIDER: &str = "org.apache.spark.sql.execution.streaming.state.RocksDBStateStoreProvider";
/// From this version on, each snapshot of a query with changelogs uploads every old SST again, under a new
/// name. That guards against a rare loss of files, so statestore does not disable it.
pub const MIN_SST_REUPLOAD_VERSION: Version = (4, 2);
const HEAP_VARIABLE: &str = "SPARK_EXECUTOR_MEMORY";
/// Spark overwrites a template's value of the first variable. The second takes precedence over the first.
const DIRECTORY_VARIABLES: [&str; 2] = ["SPARK_LOCAL_DIRS", "SPARK_EXECUTOR_DIRS"];
/// Holds a boolean key, followed by the defaults that the driver's hook applies if the job sets that key to
/// true.
const CONDITIONAL_DEFAULTS_VARIABLE: &str = "STATESTORE_SPARK_CONF_IF";
/// The hook applies these settings unless the job sets one of the keys in `DEFAULTS_UNLESS_VARIABLE`.
const DEFAULTS_VARIABLE: &str = "STATESTORE_SPARK_CONF";
const DEFAULTS_UNLESS_VARIABLE: &str = "STATESTORE_SPARK_CONF_UNLESS";
/// The hook applies these settings even if the job sets the same keys.
const OVERRIDES_VARIABLE: &str = "STATESTORE_SPARK_WRITTEN";
/// The default detection time is not applied to a job that sets one of these keys.
const TIMEOUT_KEYS: [&str; 6] = [
    "spark.network.timeout",
    "spark.network.timeoutInterval",
    "spark.executor.heartbeatInterval",
    "spark.executor.heartbeat.maxFailures",
    "spark.storage.blockManagerHeartbeatTimeoutMs",
    "spark.shuffle.io.connectionTimeout",
];
const DEFAULT_HEARTBEAT_TIMEOUT_SECONDS: i32 = 120;
/// The uid that Spark's images have a passwd entry for.
const IMAGE_UID: i64 = 185;

pub fn build_mutation(input: &ConfigureInput) -> EngineMutation {
    let Some(pod) = &input.pod.spec else { return EngineMutation::default() };
    match input.member.role {
        Role::Coordinator => configure_driver(input),
        Role::Worker => configure_executor(input, pod, &pod.containers[input.member.container_index]),
    }
}

/// The job's configuration is not readable at admission, so the defaults are passed as system properties, which
/// have the lowest precedence. Each is also valid on an unmutated executor.
fn configure_driver(input: &ConfigureInput) -> EngineMutation {
    let build_store_setting = |key: &str, value| (format!("{STATE_STORE_PREFIX}{key}"), value);
    let build_label_setting = |name: &str, value| (format!("spark.kubernetes.executor.label.{name}"), value);
    let mut settings = vec![
        build_label_setting(PROFILE_LABEL, input.profile),
        // Applies only to a new checkpoint. An existing one has its provider in its offset log.
        build_store_setting("providerClass", ROCKSDB_PROVIDER),
        // Without this, an evicted executor fails every task that it receives while it shuts down.
        ("spark.decommission.enabled".to_owned(), "true"),
        // Without this, the executor exits after its last task, and the batch must recompute its shuffle
        // blocks.
        ("spark.test.executor.decommission.initial.sleep.millis".to_owned(), "10000"),
        // Without this, executor failures from lost nodes accumulate until the application exits.
        ("spark.executor.failuresValidityInterval".to_owned(), "10m"),
        // These delays pass before a failed fetch checks whether the source executor is still alive.
        ("spark.shuffle.io.connectionCreationTimeout".to_owned(), "2s"),
        ("spark.shuffle.io.retryWait".to_owned(), "1s"),
        ("spark.shuffle.io.maxRetries".to_owned(), "15"),
    ];
    let is_label_value = |job: &&str| {
        job.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
    };
    settings.extend(
        input.member.job.as_deref().filter(is_label_value).map(|job| build_label_setting(JOB_LABEL, job)),
    );
    let mut overrides: Vec<_> =
        input.tuning.settings.iter().filter(|setting| !is_executor_only(setting)).cloned().collect();
    let (mut variables, detection) = (Vec::new(), build_detection_settings(&input.spec.recovery));
    if input.spec.recovery.detection_seconds.is_some() {
        overrides.extend(detection);
    } else {
        variables.extend([
            (DEFAULTS_VARIABLE, format_hook_settings(&detection)),
            (DEFAULTS_UNLESS_VARIABLE, TIMEOUT_KEYS.join(" ")),
        ]);
    }
    variables.extend((!overrides.is_empty()).then(|| (OVERRIDES_VARIABLE, format_hook_settings(&overrides))));
    variables.extend(build_changelog_defaults(input));
    EngineMutation {
        properties: settings.into_iter().map(|(key, value)| (key, value.to_owned())).collect(),
        variables,
        ..EngineMutation::default()
    }
}

/// The hook reads `spark.statestore.detectionSeconds` and probes the executors' nodes. Heartbeats cannot
/// distinguish a paused JVM from a dead node, so their timeout is never below Spark's default.
fn build_detection_settings(recovery: &Recovery) -> Vec<Setting> {
    let seconds = recovery.get_detection_seconds();
    let mut settings = vec![
        ("spark.statestore.detectionSeconds", seconds.to_string()),
        // Without this, a task that fetches from the lost executor would block the batch. A fetch from a paused
        // executor is retried.
        ("spark.shuffle.io.connectionTimeout", format!("{seconds}s")),
    ];
    if recovery.detection_seconds.is_some() {
        let timeout_seconds = seconds.max(DEFAULT_HEARTBEAT_TIMEOUT_SECONDS);
        // Spark does not start if either interval, which the job may have raised, exceeds the timeout.
        settings.extend([
            ("spark.storage.blockManagerHeartbeatTimeoutMs", format!("{timeout_seconds}s")),
            ("spark.network.timeoutInterval", "60s".to_owned()),
            ("spark.executor.heartbeatInterval", "10s".to_owned()),
        ]);
    }
    settings.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

/// With changelogs, only maintenance uploads snapshots, and a restore replays every batch since the last.
/// Changelogs themselves are never a default: before 4.2, a late snapshot of a partition that has moved
/// can reference deleted files (SPARK-55892).
fn build_changelog_defaults(input: &ConfigureInput) -> Option<(&'static str, String)> {
    let version = pod_detection::detect_version(input.pod, input.member)?;
    (version < MIN_SST_REUPLOAD_VERSION && !input.is_state_on_heap).then(|| {
        (
            CONDITIONAL_DEFAULTS_VARIABLE,
            format!("{STATE_STORE_PREFIX}{CHANGELOG_KEY} {STATE_STORE_PREFIX}maintenanceInterval=10s"),
        )
    })
}

fn configure_executor(input: &ConfigureInput, pod: &PodSpec, container: &Container) -> EngineMutation {
    let mut spread = WorkerSpread::from_replica_count(input, &["spark-app-selector"], input.is_state_on_heap);
    spread.labels.insert("spark-role".to_owned(), "executor".to_owned());
    let mut mutation = EngineMutation { spread, ..EngineMutation::default() };
    match find_local_disk_volume(pod, container) {
        Some(name) => mutation.warnings.push(format!(
            "the job has its own volume {name}, so RocksDB stays off statestore's and prefetched files must be copied; remove it",
        )),
        None => mutation.variables.extend(DIRECTORY_VARIABLES.map(|name| (name, input.working_directory.to_owned()))),
    }

    plan_memory(input, container, &mut mutation);

    let uid = container.security_context.as_ref().and_then(|context| context.run_as_user);
    let uid = uid.or(pod.security_context.as_ref().and_then(|context| context.run_as_user));
    // For a uid without a passwd entry, the image's entry point sets `LD_PRELOAD` to nss_wrapper. A template's
    // uid is not known yet.
    mutation.loses_ld_preload = input.is_template || uid.is_some_and(|uid| uid != IMAGE_UID && uid != 0);
    mutation
}

/// Returns the name of a user-defined disk that holds one of the executor's local directories.
fn find_local_disk_volume<'a>(pod: &'a PodSpec, container: &'a Container) -> Option<&'a str> {
    let mut volumes = pod.volumes.iter().flatten();
    let named_volume =
        volumes.find(|volume| volume.name.starts_with("spark-local-dir-") && user_disk::is_disk(volume));
    let variables =
        container.env.iter().flatten().filter(|variable| DIRECTORY_VARIABLES.contains(&&*variable.name));
    let mut directories =
        variables.filter_map(|variable| variable.value.as_deref()).flat_map(|value| value.split([',', ':']));
    let directory_mount =
        directories.find_map(|directory| user_disk::find_disk_mount(pod, container, directory));
    named_volume.map(|volume| volume.name.as_str()).or(directory_mount.map(|mount| mount.name.as_str()))
}

/// The executor's hook applies RocksDB's memory settings. Set on the driver, they would also apply to unmutated
/// executors, which lack the added memory.
fn plan_memory(input: &ConfigureInput, container: &Container, mutation: &mut EngineMutation) {
    let heap = container.env.iter().flatten().rfind(|variable| variable.name == HEAP_VARIABLE);
    let heap = heap.and_then(|variable| parse_memory_size(variable.value.as_deref()?));
    let (memory, mut budget) = (&mut mutation.memory, MemoryBudget::from_spec(input.spec));
    memory.engine_parts.extend(heap.map(|heap| MemoryPart::new("heap", heap)));
    memory.remainder_name =
        if heap.is_some() { "Spark's overhead, off-heap and Python" } else { "Spark's process" };
    let mut overrides: Vec<_> = input.tuning.settings.iter().filter(is_executor_only).cloned().collect();
    match (budget.total, heap.filter(|_| input.is_state_on_heap)) {
        (Some(total), Some(heap)) => {
            let larger_size = format!("{}m", heap.saturating_add(total.0) >> 20);
            memory.larger_heap = Some(LargerHeap::Variable(HEAP_VARIABLE, larger_size));
            memory.added_parts.push(MemoryPart::new(STATE_HEAP_PART, total.0));
        }
        (None, Some(_)) => {}
        (Some(total), None) => {
            overrides.extend(build_bounded_memory_settings(total));
            memory.added_parts = budget.list_parts();
        }
        (None, None) => {
            let (default_budget, parts) = match input.can_add_memory {
                true => (rocksdb::get_default_budget(heap), &mut memory.added_parts),
                false => (rocksdb::get_overhead_budget(heap), &mut memory.engine_parts),
            };
            let total = *budget.total.insert(default_budget);
            mutation
                .variables
                .push((DEFAULTS_VARIABLE, format_hook_settings(&build_bounded_memory_settings(total))));
            mutation.variables.push((DEFAULTS_UNLESS_VARIABLE, rocksdb::list_memory_keys().join(" ")));
            parts.extend(budget.list_parts());
        }
    }
    mutation
        .variables
        .extend((!overrides.is_empty()).then(|| (OVERRIDES_VARIABLE, format_hook_settings(&overrides))));
}

/// Returns the lines for a job's `spark-defaults.conf` that accompany the pod templates. RocksDB's settings are
/// in the templates.
pub fn build_settings_file(spec: &ProfileSpec) -> String {
    let budget = MemoryBudget::from_spec(spec).total.unwrap_or(rocksdb::get_default_budget(None));
    let added_mebibytes = budget.0.saturating_add(spec.memory.headroom.unwrap_or(MIN_HEADROOM).0) >> 20;
    let lines = [
        format!(
            "# Spark overwrites a template's memory. Add {added_mebibytes}m to the job's own overhead, here 384m."
        ),
        format!("spark.executor.memoryOverhead {}m", 384 + added_mebibytes),
        "# Only for a job that uses changelogs, before Spark 4.2.".to_owned(),
        format!("#{STATE_STORE_PREFIX}maintenanceInterval 10s"),
    ];
    lines.join("\n") + "\n"
}
