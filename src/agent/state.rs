//! The state that the agent's servers and background tasks share.

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    sync::atomic::AtomicBool,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tracing::{info, warn};

use super::{
    directories::{Directories, FOLLOWER_STATUS_TTL},
    disk::Disk,
    memory_sampler::MemorySampler,
    mounts,
    options::AgentOptions,
};
use crate::{api::names::HOOK_STATUS_FILE, protocol::NodeReport};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Agent {
    pub options: AgentOptions,
    pub disk: Disk,
    pub directories: Directories,
    /// This build's copy of the hook and jemalloc.
    pub runtime_directory: PathBuf,
    /// Starts the next sweep before its interval has elapsed.
    pub sweep_trigger: Notify,
    /// Whether the kubelet has accepted the driver. Until then, no pod can mount a volume.
    pub is_registered: AtomicBool,
    /// Once true, nothing is mounted or swept. A mount or a sweep holds the read lock while it runs.
    pub is_stopping: RwLock<bool>,
    /// The latest measurements, by pod uid.
    peak_memory_bytes: Mutex<BTreeMap<String, u64>>,
    disk_used_bytes: Mutex<BTreeMap<String, u64>>,
}

impl Agent {
    /// Creates the agent's directories on the disk, and installs the hook and jemalloc there.
    pub fn initialize(options: AgentOptions) -> Result<Self> {
        let mut disk = Disk::from_path(&options.disk, &options.get_kubelet_pods_path())
            .with_context(|| format!("cannot inspect {}", options.disk.display()))?;
        let report = disk.build_report()?;
        if report.is_dedicated {
            info!(report.device, report.filesystem, report.free_bytes, "serving volumes from a local disk");
        } else {
            warn!(
                report.device,
                report.free_bytes,
                "--disk is not the mount point of a block device; serving plain directories"
            );
        }
        let directories =
            Directories::open(&options.disk).context("cannot create the agent's directories")?;
        let runtime_directory =
            directories.install_runtime(&options.runtime).context("cannot install the hook and jemalloc")?;
        disk.set_hard_link_support(directories.probe_hard_links());
        mounts::set_mount_flags(&directories.get_jobs_path(), mounts::WRITABLE)
            .context("cannot create a bind mount; the agent must be privileged")?;
        mounts::set_mount_flags(&runtime_directory, mounts::READ_ONLY)?;
        Ok(Self {
            options,
            disk,
            directories,
            runtime_directory,
            sweep_trigger: Notify::new(),
            is_registered: AtomicBool::new(false),
            is_stopping: RwLock::new(false),
            peak_memory_bytes: Mutex::default(),
            disk_used_bytes: Mutex::default(),
        })
    }

    pub fn build_report(&self) -> io::Result<NodeReport> {
        let (disk, jobs) = (self.disk.build_report()?, self.directories.read_job_reports(SystemTime::now()));
        let peak_memory_bytes = self.peak_memory_bytes.lock().clone();
        let disk_used_bytes = self.disk_used_bytes.lock().clone();
        Ok(NodeReport { disk, jobs, peak_memory_bytes, disk_used_bytes })
    }

    /// Deletes unused directories, and measures the disk usage of the remaining pods.
    pub fn sweep_disk(&self) -> io::Result<()> {
        let is_stopping = self.is_stopping.read();
        if *is_stopping {
            return Ok(());
        }
        let default_retention = Duration::from_secs(self.options.cache_retention_seconds);
        // A running follower shrinks its own cache, so only the caches of stopped followers are deleted early.
        let retention = if self.is_disk_low() { FOLLOWER_STATUS_TTL } else { default_retention };
        let result =
            self.directories.sweep_jobs(&self.options.get_kubelet_pods_path(), retention, SystemTime::now());
        let disk_used_bytes = self.directories.measure_disk_usage();
        *self.disk_used_bytes.lock() = disk_used_bytes;
        result
    }

    /// Deletes the agent's files unless a pod has mounted a volume. An agent cannot distinguish an uninstall
    /// from an upgrade, and need not: without a mount, none of its files is in use.
    pub fn shut_down(&self) -> io::Result<()> {
        *self.is_stopping.write() = true;
        if mounts::has_volume_below(&self.options.get_kubelet_pods_path())? {
            return Ok(());
        }
        info!("deleting the agent's directory, which no pod uses");
        self.directories.delete_all_jobs()?;
        mounts::unmount_bind_mount(&self.directories.get_jobs_path())?;
        mounts::unmount_bind_mount(&self.runtime_directory)?;
        self.directories.remove_root()?;
        std::fs::remove_file(self.options.get_socket_path())
    }

    /// Samples the workers' memory and the free disk space every `SAMPLE_INTERVAL`.
    pub fn sample_forever(&self) -> ! {
        let mut sampler = MemorySampler::new(&self.options.cgroups);
        loop {
            let pods = self.directories.list_pod_directories();
            let workers = pods.filter(|(_, directory)| directory.exists(HOOK_STATUS_FILE));
            sampler.sample_pods(workers.map(|(uid, _)| uid).collect());
            *self.peak_memory_bytes.lock() = sampler.list_peaks();
            if self.is_disk_low() {
                self.sweep_trigger.notify_one();
            }
            std::thread::sleep(SAMPLE_INTERVAL);
        }
    }

    fn is_disk_low(&self) -> bool {
        self.disk.build_report().is_ok_and(|disk| disk.free_bytes < disk.compute_headroom_bytes())
    }
}
