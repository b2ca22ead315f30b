//! Samples each worker's peak anonymous memory. A cgroup's own peak is of no use here, because it includes
//! the page cache, which grows to any limit.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

/// Counted from a hierarchy's root, as in `kubelet.slice/kubepods.slice/kubepods-burstable.slice/POD`.
const MAX_POD_CGROUP_DEPTH: usize = 5;

struct SampledPod {
    cgroup: Option<PathBuf>,
    peak_bytes: Option<u64>,
}

pub struct MemorySampler {
    root: PathBuf,
    /// By uid.
    pods: BTreeMap<String, SampledPod>,
}

impl MemorySampler {
    pub fn new(cgroups: &Path) -> Self {
        // cgroup v1 has one hierarchy for each controller.
        let root = Some(cgroups.join("memory")).filter(|path| path.is_dir()).unwrap_or(cgroups.to_owned());
        Self { root, pods: BTreeMap::new() }
    }

    /// Samples the pods in `uids`, which must have started, and discards the peaks of all other pods.
    pub fn sample_pods(&mut self, uids: BTreeSet<String>) {
        self.pods.retain(|uid, _| uids.contains(uid));
        for uid in uids {
            let pod = self.pods.entry(uid).or_insert_with_key(|uid| SampledPod {
                cgroup: find_cgroup(&self.root, &format!("pod{uid}"), MAX_POD_CGROUP_DEPTH),
                peak_bytes: None,
            });
            // The container that uses the most memory is assumed to be the engine's.
            let containers = pod.cgroup.iter().flat_map(|cgroup| list_subdirectories(cgroup));
            let used_bytes = containers.filter_map(|container| read_anonymous_bytes(&container)).max();
            pod.peak_bytes = pod.peak_bytes.max(used_bytes);
        }
    }

    /// Returns the peak in bytes by pod uid.
    pub fn list_peaks(&self) -> BTreeMap<String, u64> {
        self.pods.iter().filter_map(|(uid, pod)| Some((uid.clone(), pod.peak_bytes?))).collect()
    }
}

/// Returns the cgroup at most `max_depth` levels below `directory` whose name ends with `suffix`.
fn find_cgroup(directory: &Path, suffix: &str, max_depth: usize) -> Option<PathBuf> {
    // The systemd cgroup driver replaces the dashes of a uid with underscores.
    let name = directory.file_name()?.to_str()?.replace('_', "-");
    if name.trim_end_matches(".slice").ends_with(suffix) {
        return Some(directory.to_owned());
    }
    let remaining_depth = max_depth.checked_sub(1)?;
    list_subdirectories(directory).find_map(|child| find_cgroup(&child, suffix, remaining_depth))
}

fn list_subdirectories(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

fn read_anonymous_bytes(cgroup: &Path) -> Option<u64> {
    let statistics = fs::read_to_string(cgroup.join("memory.stat")).ok()?;
    let value =
        statistics.lines().find_map(|line| line.strip_prefix("anon ").or(line.strip_prefix("total_rss ")));
    value?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peak_of_the_largest_container_is_kept_with_either_cgroup_version_and_driver() {
        for (pod, key) in [
            ("memory/kubepods/burstable/poda-1", "total_rss"),
            ("kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_1.slice", "anon"),
        ] {
            let root = tempfile::tempdir().unwrap();
            let set_usage = |container: &str, bytes: u64| {
                let directory = root.path().join(pod).join(container);
                fs::create_dir_all(&directory).unwrap();
                fs::write(directory.join("memory.stat"), format!("anon_thp 99\nfile 99\n{key} {bytes}\n"))
                    .unwrap();
            };
            set_usage("sidecar", 3);
            let mut sampler = MemorySampler::new(root.path());
            for bytes in [5, 8, 6] {
                set_usage("engine", bytes);
                sampler.sample_pods(["a-1".into(), "without-cgroup".into()].into());
            }
            assert_eq!(sampler.list_peaks(), [("a-1".into(), 8)].into());
            sampler.sample_pods(BTreeSet::new());
            assert!(sampler.list_peaks().is_empty());
        }
    }
}
