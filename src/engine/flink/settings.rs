//! Translates a profile into Flink settings. Every key exists in Flink 1.20 and 2.x.

use std::collections::BTreeMap;

use super::{
    command::{StartCommand, format_shell_option},
    config::{BACKEND_KEYS, CHECKPOINT_DIRECTORY_KEYS, JobConfig, build_setting, parse_map_entries},
    failover,
    memory::{ProcessMemory, get_user_rocksdb_memory},
    reserve, rocksdb, temporary_directories,
};
use crate::{
    api::{
        MemoryPart, ProfileSpec, STATE_HEAP_PART,
        names::{PROFILE_LABEL, escape_variable_references},
    },
    engine::{
        ConfigureInput, EngineMutation, LargerHeap, Role, Setting, Tuning, WorkerMemory,
        budget::MemoryBudget, pod::WorkerSpread,
    },
    store::strip_credentials,
};

/// Enabled for every role, unless the job sets either key. Also valid on an unmutated worker.
const LOCAL_RECOVERY_KEYS: &[&str] = &["execution.state-recovery.from-local", "state.backend.local-recovery"];
const WORKING_DIRECTORY_KEY: &str = "process.taskmanager.working-dir";
const WORKING_DIRECTORY_KEYS: [&str; 2] = [WORKING_DIRECTORY_KEY, "process.working-dir"];
/// These keys move RocksDB's files, or their copy for local recovery, out of the working directory. If the two
/// were on different mounts, each checkpoint would copy the whole state instead of hard-linking it.
const SEPARATE_DIRECTORY_KEYS: [&str; 4] = [
    "state.backend.rocksdb.localdir",
    "state.backend.rocksdb.checkpointdir",
    "execution.checkpointing.local-backup.dirs",
    "taskmanager.state.local.root-dirs",
];
const FIXED_PER_SLOT_KEY: &str = "state.backend.rocksdb.memory.fixed-per-slot";
const WORKER_LABELS_KEY: &str = "kubernetes.taskmanager.labels";
/// The labels that name a pod's cluster and role.
const SELECTOR_LABELS: [&str; 5] = [
    "app",
    "app.kubernetes.io/instance",
    "app.kubernetes.io/name",
    "component",
    "app.kubernetes.io/component",
];

pub fn build_mutation(input: &ConfigureInput) -> EngineMutation {
    let Some(spec) = &input.pod.spec else { return EngineMutation::default() };
    let container = &spec.containers[input.member.container_index];
    let command = StartCommand::from_container(container);
    let config = JobConfig::read(input.config, container, command.as_ref());
    // A JobManager's container restarts in its pod, also after the profile and its ConfigMap were deleted.
    let is_hook_optional = input.member.role == Role::Coordinator;
    let mut mutation =
        EngineMutation { memory: plan_memory(input, &config), is_hook_optional, ..EngineMutation::default() };
    if input.member.role == Role::Worker {
        let is_on_heap = is_state_on_heap(input, &config);
        let reserve_slots = reserve::plan_reserve_slots(input, container, &config, is_on_heap);
        mutation.spread = plan_spread(input, is_on_heap);
        mutation.reserve_slots = Some(reserve_slots);
    }
    let Some(command) = command else {
        mutation.warnings.push(format!(
            "container {} does not start Flink in a known way, so it gets no Flink settings and RocksDB \
             stays off the volume; use the image's taskmanager, jobmanager or standalone-job argument",
            container.name
        ));
        return mutation;
    };

    let mut settings = Vec::new();
    if config.get(LOCAL_RECOVERY_KEYS).is_none() && config.get(&SEPARATE_DIRECTORY_KEYS).is_none() {
        settings.push(build_setting(LOCAL_RECOVERY_KEYS[0], "true"));
    }
    let (recovery, tuning) = (&input.spec.recovery, input.tuning);
    settings.retain(|(key, _)| tuning.settings.iter().all(|(tuned_key, _)| tuned_key != key));
    settings.extend(tuning.settings.iter().cloned());
    if input.config.is_some() && !rocksdb::is_tuned(&config) {
        settings.extend(tuning.defaults.iter().cloned());
    }
    match rocksdb::build_changelog_settings(input.spec, &config) {
        Ok(changelog) => settings.extend(changelog),
        Err(warning) => mutation.warnings.push(warning),
    }
    match input.member.role {
        Role::Coordinator => {
            settings.extend(failover::build_coordinator_settings(recovery, &config));
            let visible_config = (input.config.is_some() || input.is_template).then_some(&config);
            mutation.variables.extend(failover::build_detection_variable(recovery, visible_config));
            settings.extend(command.is_native().then(|| build_worker_label_setting(input.profile, &config)));
        }
        Role::Worker => {
            let file_config = input
                .config
                .filter(|_| command.is_native())
                .map(|files| JobConfig::read(Some(files), container, None));
            settings.extend(
                file_config.and_then(|file_config| failover::reset_inherited_timeout(&config, &file_config)),
            );
            // A replacement is idle until the rebalance, as a spare is until a loss.
            if recovery.spare_workers > Some(0) || recovery.is_takeover_enabled() {
                mutation.variables.extend(build_warm_up_variable(&config));
            }
            match SEPARATE_DIRECTORY_KEYS.iter().chain(&WORKING_DIRECTORY_KEYS).find_map(|key| Some((key, config.get(&[key])?))) {
                None => match temporary_directories::find_disk_mount(input, spec, container, &config) {
                    None => settings.push(build_setting(WORKING_DIRECTORY_KEY, input.working_directory)),
                    Some(mount) => mutation.warnings.push(format!(
                        "io.tmp.dirs may be on the job's own volume {}, so RocksDB is not moved and prefetched \
                         files must be copied; to move it, set io.tmp.dirs to a directory outside {}",
                        mount.name, mount.mount_path
                    )),
                },
                Some((_, directory)) if directory == input.working_directory => {}
                Some((key, _)) => mutation.warnings.push(format!(
                    "the job sets {key}, so RocksDB stays off the volume and prefetched files must be copied; remove it"
                )),
            }
            // These settings need the memory that this mutation adds, so they are set only on the worker.
            if let Some(budget) =
                MemoryBudget::from_spec(input.spec).total.filter(|_| mutation.memory.larger_heap.is_none())
            {
                if config.has_key_with_prefix(FIXED_PER_SLOT_KEY) {
                    mutation.warnings.push(format!(
                        "the job sets {FIXED_PER_SLOT_KEY}, which Flink prefers to memory.rocksdb; remove one"
                    ));
                }
                settings.push(build_setting("state.backend.rocksdb.memory.managed", "false"));
                settings.push(build_setting(
                    "state.backend.rocksdb.memory.fixed-per-tm",
                    format!("{}b", budget.0),
                ));
            }
        }
    }
    settings.retain(|(key, value)| config.get(&[key]) != Some(value));
    mutation.args = (!settings.is_empty()).then(|| command.build_args(&settings));
    mutation
}

fn is_state_on_heap(input: &ConfigureInput, config: &JobConfig) -> bool {
    input.is_state_on_heap
        || config.get(BACKEND_KEYS).is_some_and(|backend| backend.eq_ignore_ascii_case("hashmap"))
}

fn plan_spread(input: &ConfigureInput, is_state_on_heap: bool) -> WorkerSpread {
    let mut spread = WorkerSpread::from_replica_count(input, &SELECTOR_LABELS, is_state_on_heap);
    if input.is_template {
        spread.labels.insert("component".to_owned(), "taskmanager".to_owned());
    }
    // Flink chooses the idle worker only after scheduling, so no two workers should share a node.
    spread.needs_own_node = input.spec.recovery.spare_workers > Some(0);
    spread
}

fn plan_memory(input: &ConfigureInput, config: &JobConfig) -> WorkerMemory {
    let (process, budget) = (ProcessMemory::from_config(config), MemoryBudget::from_spec(input.spec));
    let mut memory = WorkerMemory {
        engine_parts: process.as_ref().map(ProcessMemory::list_parts).unwrap_or_default(),
        is_complete: process.is_some(),
        remainder_name: if process.is_some() { "the rest of the container's own" } else { "Flink's process" },
        ..WorkerMemory::default()
    };
    match (budget.total, process.filter(|_| is_state_on_heap(input, config))) {
        (Some(total), Some(process)) => {
            memory.added_parts.push(MemoryPart::new(STATE_HEAP_PART, total.0));
            memory.larger_heap = Some(LargerHeap::Override(process.heap.saturating_add(total.0)));
        }
        (Some(_), None) if !config.has_key_with_prefix(FIXED_PER_SLOT_KEY) => {
            memory.added_parts = budget.list_parts()
        }
        _ => memory.added_parts.extend(get_user_rocksdb_memory(config)),
    }
    memory
}

/// Returns the variable that makes the hook load RocksDB and the object store client while the worker is idle.
fn build_warm_up_variable(config: &JobConfig) -> Option<(&'static str, String)> {
    config.get(BACKEND_KEYS).filter(|backend| backend.eq_ignore_ascii_case("rocksdb"))?;
    let directory = config.get(CHECKPOINT_DIRECTORY_KEYS)?;
    (strip_credentials(directory) == directory)
        .then(|| ("STATESTORE_WARM_UP", escape_variable_references(directory)))
}

/// Returns the setting that makes a JobManager add the profile label to the workers that it creates.
fn build_worker_label_setting(profile: &str, config: &JobConfig) -> Setting {
    // Flink ignores `labels.<key>` if `labels` is set. So `labels` is extended if the job sets it, and
    // otherwise left unset, which keeps the job's `labels.<key>` entries in effect.
    let Some(user_labels) = config.get(&[WORKER_LABELS_KEY]) else {
        let key = format!("{WORKER_LABELS_KEY}.{PROFILE_LABEL}");
        return build_setting(&key, config.get(&[&key]).unwrap_or(profile));
    };
    if parse_map_entries(user_labels).any(|(key, _)| key == PROFILE_LABEL) {
        return build_setting(WORKER_LABELS_KEY, user_labels);
    }
    let entries: Vec<_> = parse_map_entries(user_labels)
        .chain([(PROFILE_LABEL, profile)])
        .map(|(key, value)| format!("{key}:{value}"))
        .collect();
    build_setting(WORKER_LABELS_KEY, entries.join(","))
}

/// Returns the profile's settings as lines for a job's `config.yaml`, for native Kubernetes without the
/// webhook.
pub fn build_settings_file(
    profile: &str,
    spec: &ProfileSpec,
    tuning: &Tuning,
    working_directory: &str,
) -> String {
    let local_recovery = std::iter::once(build_setting(LOCAL_RECOVERY_KEYS[0], "true"));
    let failover = failover::build_coordinator_settings(&spec.recovery, &JobConfig::default());
    let settings: BTreeMap<_, _> = local_recovery
        .chain(failover)
        .chain(tuning.defaults.clone())
        .chain(tuning.settings.clone())
        .collect();
    let mut lines: Vec<_> = settings.iter().map(|(key, value)| format!("{key}: {value}")).collect();
    if let Some(is_enabled) = spec.rocksdb.changelog {
        lines.push(
            "# Changelogs also need state.changelog.storage and state.changelog.dstl.dfs.base-path."
                .to_owned(),
        );
        lines.push(format!("#state.changelog.enabled: {is_enabled}"));
    }
    lines.extend([
        format!("kubernetes.jobmanager.labels: {PROFILE_LABEL}:{profile}"),
        format!(
            "kubernetes.jobmanager.annotations: {}:{}",
            crate::api::names::VERSION_ANNOTATION,
            spec.compute_version()
        ),
        "# Omit the next setting if io.tmp.dirs is on a volume of the job's own.".to_owned(),
        "# An argument, because only there does Kubernetes fill in the pod's uid.".to_owned(),
        format!(
            "kubernetes.taskmanager.entrypoint.args: {}",
            format_shell_option(WORKING_DIRECTORY_KEY, working_directory)
        ),
        "# Flink overwrites a template's memory, so the headroom for native memory is a factor.".to_owned(),
        "kubernetes.taskmanager.memory.limit-factor: 1.1".to_owned(),
    ]);
    if let Some(budget) = MemoryBudget::from_spec(spec).total {
        lines.push(
            "# This is part of taskmanager.memory.process.size; raise that to keep the heap.".to_owned(),
        );
        lines.push(format!("taskmanager.memory.managed.size: {}b", budget.0));
    }
    lines.join("\n") + "\n"
}
