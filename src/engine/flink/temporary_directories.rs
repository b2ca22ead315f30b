//! Finds a TaskManager's temporary directories, which hold RocksDB if no working directory is set.

use k8s_openapi::api::core::v1::{Container, PodSpec, VolumeMount};

use super::config::JobConfig;
use crate::engine::{ConfigureInput, user_disk};

const DIRECTORY_KEYS: &[&str] = &["io.tmp.dirs", "taskmanager.tmp.dirs"];
const JVM_OPTION_KEYS: [&str; 5] = [
    "env.java.opts.taskmanager",
    "env.java.default-opts.taskmanager",
    "env.java.opts.all",
    "env.java.opts",
    "env.java.default-opts.all",
];
const JVM_DEFAULT_DIRECTORY: &str = "/tmp";

/// Returns the mount of a user-defined disk that holds, or may hold, a temporary directory.
pub fn find_disk_mount<'a>(
    input: &ConfigureInput,
    pod: &'a PodSpec,
    container: &'a Container,
    config: &JobConfig,
) -> Option<&'a VolumeMount> {
    let directories = list_directories(container, config);
    let has_hidden_properties = container
        .env
        .iter()
        .flatten()
        .any(|variable| variable.name == "FLINK_PROPERTIES" && variable.value_from.is_some());
    let is_config_visible = input.config.is_some() && !has_hidden_properties;
    let are_directories_known = (is_config_visible || config.get(DIRECTORY_KEYS).is_some())
        && directories.iter().all(|directory| directory.starts_with('/') && !directory.contains('$'));
    let known_mount =
        directories.iter().find_map(|directory| user_disk::find_disk_mount(pod, container, directory));
    if known_mount.is_some() || are_directories_known {
        return known_mount;
    }
    let checkpoint_claim = input.spec.checkpoints.volume_claim.as_ref();
    let checkpoint_path = checkpoint_claim.map(|claim| claim.mount_path.trim_end_matches('/'));
    user_disk::list_disk_mounts(pod, container)
        .find(|mount| Some(mount.mount_path.trim_end_matches('/')) != checkpoint_path)
}

fn list_directories<'a>(container: &'a Container, config: &'a JobConfig) -> Vec<&'a str> {
    let unquote = |text: &'a str| text.trim_matches([' ', '[', ']', '"', '\'']);
    if let Some(directories) = config.get(DIRECTORY_KEYS) {
        return directories.split([',', '|', ':']).map(unquote).filter(|path| !path.is_empty()).collect();
    }
    let variables = container.env.iter().flatten().filter_map(|variable| variable.value.as_deref());
    let jvm_options = JVM_OPTION_KEYS.iter().filter_map(|key| config.get(&[key])).chain(variables);
    let directories: Vec<_> = jvm_options
        .flat_map(str::split_whitespace)
        .filter_map(|option| unquote(option).strip_prefix("-Djava.io.tmpdir="))
        .map(unquote)
        .collect();
    if directories.is_empty() { vec![JVM_DEFAULT_DIRECTORY] } else { directories }
}
