//! Identifies and measures the file system behind `--disk`.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, StatxFlags, statvfs, statx};

use crate::protocol::DiskReport;

pub struct Disk {
    path: PathBuf,
    /// The fields of the report that do not change while the agent runs.
    identity: DiskReport,
}

impl Disk {
    pub fn from_path(path: &Path, kubelet_pods: &Path) -> io::Result<Self> {
        let mount_id = statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id;
        let mountinfo = std::fs::read_to_string("/proc/self/mountinfo")?;
        let identity = identify_mount(&mountinfo, mount_id).ok_or_else(|| {
            io::Error::other(format!(
                "mount id {mount_id} is not in /proc/self/mountinfo; the agent needs Linux 5.8 or later"
            ))
        })?;
        let is_shared_with_kubelet = path.metadata()?.dev() == kubelet_pods.metadata()?.dev();
        Ok(Self { path: path.to_owned(), identity: DiskReport { is_shared_with_kubelet, ..identity } })
    }

    pub fn set_hard_link_support(&mut self, has_hard_links: bool) {
        self.identity.is_missing_hard_links = !has_hard_links;
    }

    pub fn build_report(&self) -> io::Result<DiskReport> {
        let space = statvfs(&self.path)?;
        Ok(DiskReport {
            capacity_bytes: space.f_blocks * space.f_frsize,
            free_bytes: space.f_bavail * space.f_frsize,
            ..self.identity.clone()
        })
    }

    pub fn is_dedicated(&self) -> bool {
        self.identity.is_dedicated
    }
}

/// A hostPath volume is a bind mount, and the fourth field in `mountinfo` is its root within the file system.
/// That root is `/` if a disk is mounted at the host path, and otherwise a directory on the root disk.
fn identify_mount(mountinfo: &str, mount_id: u64) -> Option<DiskReport> {
    let line = mountinfo.lines().find(|line| line.split(' ').next() == Some(&mount_id.to_string()))?;
    let (mount_fields, source_fields) = line.split_once(" - ")?;
    let mut source_fields = source_fields.split(' ');
    let (filesystem, device) = (source_fields.next()?.to_owned(), source_fields.next()?.to_owned());
    let is_dedicated = mount_fields.split(' ').nth(3)? == "/" && device.starts_with("/dev/");
    Some(DiskReport { device, filesystem, is_dedicated, ..DiskReport::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTINFO: &str = "\
7 1 9:127 / /disk rw,noatime shared:3 - xfs /dev/md127 rw
77 1 259:1 /mnt/nvme /disk rw - ext4 /dev/nvme0n1p1 rw
78 1 0:40 / /disk rw - tmpfs tmpfs rw";

    #[test]
    fn only_the_mount_point_of_a_block_device_is_a_local_disk() {
        let identify =
            |mount_id| identify_mount(MOUNTINFO, mount_id).map(|disk| (disk.device, disk.is_dedicated));
        assert_eq!(identify(7), Some(("/dev/md127".into(), true)));
        assert_eq!(identify(77), Some(("/dev/nvme0n1p1".into(), false)));
        assert_eq!(identify(78), Some(("tmpfs".into(), false)));
        assert_eq!(identify(8), None);
    }
}
