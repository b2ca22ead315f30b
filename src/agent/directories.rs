//! The agent's directories on the disk. They are its only persistent state, so a crash loses nothing.
//!
//! ```text
//! statestore/                          accessible only to root
//!   runtime/<hash>/                    the hook and jemalloc
//!   jobs/<namespace>/<profile>/<job>/  mounted into the job's pods
//!     cache/  pods/<uid>/              writable by those pods
//!   jobs/.trash/                       deleted by the next sweep
//! ```
//!
//! A pod that runs as root can create any symbolic link in its job's directory. Every path below that
//! directory is therefore opened through a `Dir`, which rejects a path that resolves outside it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use cap_std::{
    ambient_authority,
    fs::{Dir, OpenOptions, OpenOptionsExt},
};
use parking_lot::Mutex;
use rustix::fs::{OFlags, XattrFlags, setxattr};
use serde::de::DeserializeOwned;
use tracing::{debug, info};

use super::{
    request::{JobKey, PathComponent},
    trash::Trash,
    usage,
};
use crate::{
    api::names::*,
    engine::{LocalStateLayout, list_engines},
    protocol::{AgentCommand, DecodeError, JobReport, decode_message},
};

const JOBS_DIRECTORY: &str = "jobs";
/// A pod may have replaced a file with a symbolic link or a FIFO.
const UNTRUSTED_FILE_FLAGS: i32 = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).bits().cast_signed();
const MAX_ENTRIES_PER_LEVEL: usize = 1024;
const MAX_STATUS_BYTES: u64 = 16 << 10;
/// A running follower rewrites its status twice a second.
pub const FOLLOWER_STATUS_TTL: Duration = Duration::from_secs(10);

pub struct Directories {
    root: PathBuf,
    trash: Trash,
    /// Prevents a sweep from deleting a directory that is being mounted or written to.
    mutation_lock: Mutex<()>,
}

impl Directories {
    pub fn open(disk: &Path) -> io::Result<Self> {
        let root = disk.join("statestore");
        create_directory(&root, 0o700)?;
        create_directory(&root.join(JOBS_DIRECTORY), 0o755)?;
        // The trash is inside `jobs`, because a rename cannot leave that mount. No namespace starts with a dot.
        let trash = Trash::new(root.join(JOBS_DIRECTORY).join(".trash"));
        Ok(Self { root, trash, mutation_lock: Mutex::new(()) })
    }

    pub fn get_jobs_path(&self) -> PathBuf {
        self.root.join(JOBS_DIRECTORY)
    }

    /// Returns whether the file system supports hard links.
    pub fn probe_hard_links(&self) -> bool {
        let [file, link] = ["probe", "probe.link"].map(|name| self.root.join(name));
        fs::remove_file(&link).ok();
        let result = fs::write(&file, "").and_then(|()| fs::hard_link(&file, &link));
        fs::remove_file(file).and(fs::remove_file(link)).ok();
        !result.is_err_and(|error| {
            matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::Unsupported)
        })
    }

    /// Deletes every cache and every pod's directory.
    pub fn delete_all_jobs(&self) -> io::Result<()> {
        let _guard = self.mutation_lock.lock();
        let jobs = open_directory(&self.get_jobs_path())?;
        list_children(&self.get_jobs_path())
            .try_for_each(|namespace| self.trash.move_to_trash(&jobs, get_file_name(&namespace).as_ref()))?;
        self.trash.delete_contents()
    }

    pub fn remove_root(&self) -> io::Result<()> {
        fs::remove_dir_all(&self.root)
    }

    /// Copies the hook and jemalloc from `source` to a directory that is named after their hash, and returns
    /// that directory. Running JVMs keep the copy that they have mounted.
    pub fn install_runtime(&self, source: &Path) -> io::Result<PathBuf> {
        let files = [
            (HOOK_JAR, fs::read(source.join(HOOK_JAR))?),
            (JEMALLOC_LIBRARY, fs::read(source.join(JEMALLOC_LIBRARY))?),
            (PRELOAD_FILE, format!("{RUNTIME_MOUNT}/{JEMALLOC_LIBRARY}\n").into_bytes()),
        ];
        let hash = compute_short_hash(files.each_ref().map(|(_, content)| &content[..]).concat());
        let directory = self.root.join("runtime").join(hash);
        if !directory.exists() {
            let staging_directory = directory.with_extension("next");
            create_directory(&staging_directory, 0o755)?;
            for (name, content) in files {
                let path = staging_directory.join(name);
                fs::write(&path, content)?;
                fs::set_permissions(&path, Permissions::from_mode(0o644))?;
                File::open(path)?.sync_all()?;
            }
            fs::rename(staging_directory, &directory)?;
        }
        list_children(&directory).chain([directory.clone()]).for_each(|path| set_selinux_label(&path));
        Ok(directory)
    }

    /// Creates the pod's directory, and returns the path of the job's. CSI does not tell which user the pod
    /// runs as, so the directories are world-writable. Only the job's pods can reach them.
    pub fn add_pod(&self, job_key: &JobKey, pod_uid: &PathComponent) -> io::Result<PathBuf> {
        let _guard = self.mutation_lock.lock();
        let job_path = self.get_job_path(job_key);
        create_directory(&job_path, 0o755)?;
        let job = open_directory(&job_path)?;
        create_subdirectory(&job, CACHE_DIRECTORY.as_ref(), 0o777)?;
        create_subdirectory(&job, PODS_DIRECTORY.as_ref(), 0o755)?;
        create_subdirectory(&job, &get_pod_path(pod_uid), 0o777)?;
        Ok(job_path)
    }

    /// Moves the pod's directory to the trash. The next sweep frees the space.
    pub fn remove_pod(&self, pod_uid: &PathComponent) -> io::Result<()> {
        let _guard = self.mutation_lock.lock();
        let jobs = self.list_job_paths().filter_map(|job_path| open_directory(&job_path).ok());
        jobs.filter(|job| job.exists(get_pod_path(pod_uid)))
            .try_for_each(|job| self.trash.move_to_trash(&job, &get_pod_path(pod_uid)))
    }

    /// Deletes the directories of pods that are not in `kubelet_pods`, and the caches that have been unused
    /// for `retention`.
    pub fn sweep_jobs(&self, kubelet_pods: &Path, retention: Duration, now: SystemTime) -> io::Result<()> {
        // If `kubelet_pods` were missing, every pod would appear to be deleted.
        fs::metadata(kubelet_pods)?;
        let mut result = Ok(());
        for job_path in self.list_job_paths() {
            result = result.and(self.sweep_job(&job_path, kubelet_pods, retention, now));
        }
        result.and(self.trash.delete_contents())
    }

    fn sweep_job(
        &self,
        job_path: &Path,
        kubelet_pods: &Path,
        retention: Duration,
        now: SystemTime,
    ) -> io::Result<()> {
        let _guard = self.mutation_lock.lock();
        let (job, cache_path) = (open_directory(job_path)?, Path::new(CACHE_DIRECTORY));
        for pod_uid in list_names(&job, PODS_DIRECTORY) {
            if !kubelet_pods.join(&pod_uid).try_exists()? {
                info!(job = %job_path.display(), pod = pod_uid, "deleting the directory of a deleted pod");
                self.trash.move_to_trash(&job, &get_pod_path(pod_uid))?;
            }
        }
        // A follower renames its status into the cache directory, which updates that directory's mtime.
        if get_age(&job, cache_path, now) < retention {
            return Ok(());
        }
        if list_names(&job, PODS_DIRECTORY).next().is_none() {
            self.trash
                .move_to_trash(&open_directory(&job_path.join(".."))?, get_file_name(job_path).as_ref())?;
            // Deletes the profile's and the namespace's directories if they are now empty.
            job_path.ancestors().skip(1).take(2).try_for_each(fs::remove_dir).ok();
        } else if list_names(&job, CACHE_DIRECTORY).next().is_some() {
            self.trash.move_to_trash(&job, cache_path)?;
            create_subdirectory(&job, cache_path, 0o777)?;
        }
        Ok(())
    }

    /// Atomically writes `command` to the job's cache directory, where the follower polls for it.
    pub fn write_control_file(&self, job_key: &JobKey, command: &AgentCommand) -> io::Result<()> {
        let _guard = self.mutation_lock.lock();
        let job = open_directory(&self.get_job_path(job_key))?;
        let path = Path::new(CACHE_DIRECTORY).join(command.get_control_file().as_str());
        let (temporary_path, mut options) = (path.with_extension("next"), OpenOptions::new());
        options.write(true).create(true).truncate(true).mode(0o644).custom_flags(UNTRUSTED_FILE_FLAGS);
        job.open_with(&temporary_path, &options)?.write_all(command.encode_body()?.as_bytes())?;
        job.rename(temporary_path, &job, path)
    }

    pub fn read_job_reports(&self, now: SystemTime) -> Vec<JobReport> {
        self.list_job_paths().filter_map(|job_path| read_job_report(&job_path, now)).collect()
    }

    /// Returns the uid and the directory of every pod.
    pub fn list_pod_directories(&self) -> impl Iterator<Item = (String, Dir)> {
        self.list_job_paths().filter_map(|job_path| open_directory(&job_path).ok()).flat_map(|job| {
            list_names(&job, PODS_DIRECTORY).filter_map(move |uid| {
                job.open_dir(get_pod_path(&uid)).ok().map(|directory| (uid, directory))
            })
        })
    }

    /// Returns the used bytes by pod uid.
    pub fn measure_disk_usage(&self) -> BTreeMap<String, u64> {
        self.list_pod_directories()
            .map(|(uid, directory)| (uid, usage::measure_used_bytes(&directory)))
            .collect()
    }

    fn get_job_path(&self, job_key: &JobKey) -> PathBuf {
        self.get_jobs_path().join(&job_key.namespace).join(&job_key.profile).join(&job_key.job)
    }

    fn list_job_paths(&self) -> impl Iterator<Item = PathBuf> {
        list_children(&self.get_jobs_path())
            .flat_map(|namespace| list_children(&namespace))
            .flat_map(|profile| list_children(&profile))
    }
}

fn read_job_report(job_path: &Path, now: SystemTime) -> Option<JobReport> {
    let [job_name, profile, namespace] =
        [0, 1, 2].map(|level| job_path.ancestors().nth(level).map(get_file_name).unwrap_or_default());
    let job = open_directory(job_path).ok()?;
    let follower_path = Path::new(CACHE_DIRECTORY).join(FOLLOWER_STATUS_FILE);
    let read_hook_status = |uid: String| {
        read_status(&job, &get_pod_path(&uid).join(HOOK_STATUS_FILE)).map(|status| (uid, status))
    };
    Some(JobReport {
        namespace,
        profile,
        job: job_name,
        follower: read_status(&job, &follower_path)
            .filter(|_| get_age(&job, &follower_path, now) < FOLLOWER_STATUS_TTL),
        hooks: list_names(&job, PODS_DIRECTORY).filter_map(read_hook_status).collect(),
        subtasks: list_names(&job, PODS_DIRECTORY)
            .map(|uid| (uid.clone(), list_subtasks(&job, &uid)))
            .collect(),
    })
}

/// Reads at most `MAX_STATUS_BYTES`, because a pod wrote the file. Returns `None` if it cannot be decoded.
fn read_status<T: DeserializeOwned>(job: &Dir, path: &Path) -> Option<T> {
    let file = job.open_with(path, OpenOptions::new().read(true).custom_flags(UNTRUSTED_FILE_FLAGS)).ok()?;
    let mut json = Vec::new();
    file.take(MAX_STATUS_BYTES).read_to_end(&mut json).ok()?;
    // A warning would let any pod fill the agent's log.
    let log_error = |error: &DecodeError| debug!(path = %path.display(), %error, "ignoring a status file");
    decode_message(&json).inspect_err(log_error).ok()
}

/// Returns the indexes of the subtasks with local state. The pod controls the tree, so the search is bounded.
fn list_subtasks(job: &Dir, pod_uid: &str) -> BTreeSet<u32> {
    let layouts = list_engines().filter_map(|engine| engine.capabilities().local_state_layout.as_ref());
    layouts.flat_map(|layout| list_subtasks_in_layout(job, pod_uid, layout)).collect()
}

fn list_subtasks_in_layout(job: &Dir, pod_uid: &str, layout: &LocalStateLayout) -> BTreeSet<u32> {
    let mut directories = vec![get_pod_path(pod_uid)];
    for prefix in layout.directory_prefixes {
        let entries =
            directories.iter().flat_map(|parent| list_names(job, parent).map(move |name| (parent, name)));
        let matches = entries.take(MAX_ENTRIES_PER_LEVEL).filter(|(_, name)| name.starts_with(prefix));
        directories = matches.map(|(parent, name)| parent.join(name)).collect();
    }
    directories
        .iter()
        .filter_map(|directory| (layout.parse_subtask_index)(&get_file_name(directory)))
        .collect()
}

/// Lets every container read `path` under SELinux. The container runtime does not relabel a read-only volume,
/// and a JVM that cannot read its `-javaagent` does not start.
fn set_selinux_label(path: &Path) {
    // Bottlerocket denies this, and its default label is already readable.
    if let Err(error) =
        setxattr(path, "security.selinux", b"system_u:object_r:container_file_t:s0", XattrFlags::empty())
    {
        debug!(path = %path.display(), %error, "cannot set the SELinux label");
    }
}

fn open_directory(path: &Path) -> io::Result<Dir> {
    Dir::open_ambient_dir(path, ambient_authority())
}

fn create_directory(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn create_subdirectory(job: &Dir, path: &Path, mode: u32) -> io::Result<()> {
    job.create_dir_all(path)?;
    job.set_permissions(path, cap_std::fs::Permissions::from_std(Permissions::from_mode(mode)))
}

/// Returns the path of the pod's directory, relative to its job's.
fn get_pod_path(uid: impl AsRef<Path>) -> PathBuf {
    Path::new(PODS_DIRECTORY).join(uid)
}

/// Returns the entry names in `path`, which is relative to `job`.
fn list_names<P: AsRef<Path>>(job: &Dir, path: P) -> impl Iterator<Item = String> + use<P> {
    job.read_dir(path)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}

/// Returns the paths of the entries in `directory` whose names do not start with a dot.
fn list_children(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")).map(|entry| entry.path())
}

fn get_file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Returns the absolute difference between `now` and the mtime of `path`. Otherwise, a pod could keep its
/// cache forever by setting an mtime in the future.
fn get_age(job: &Dir, path: &Path, now: SystemTime) -> Duration {
    let modified_at = job.symlink_metadata(path).and_then(|metadata| metadata.modified());
    modified_at.map_or(Duration::MAX, |time| {
        now.duration_since(time.into_std()).unwrap_or_else(|error| error.duration())
    })
}

#[cfg(test)]
mod tests;
