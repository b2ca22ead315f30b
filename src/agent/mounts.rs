//! Bind mounts. The kubelet retries its calls, so binding and unbinding a volume are idempotent.

use std::{fs, io, path::Path};

use rustix::{
    fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx},
    mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount},
};

// Without `noexec`, because an engine extracts RocksDB's native library into its working directory.
pub const WRITABLE: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
pub const READ_ONLY: MountFlags = WRITABLE.union(MountFlags::RDONLY);

/// Sets `flags` on `directory` and on every later bind mount from it. Remounting each target would not work,
/// because a remount does not propagate to the kubelet's mount namespace.
pub fn set_mount_flags(directory: &Path, flags: MountFlags) -> io::Result<()> {
    mount_bind(directory, directory)?;
    Ok(mount_remount(directory, flags | MountFlags::BIND, "")?)
}

/// Removes the mount that `set_mount_flags` created on `directory`.
pub fn unmount_bind_mount(directory: &Path) -> io::Result<()> {
    Ok(unmount(directory, UnmountFlags::DETACH)?)
}

pub fn bind_volume(source: &Path, target: &Path) -> io::Result<()> {
    fs::create_dir_all(target)?;
    if is_mounted(target)? { Ok(()) } else { Ok(mount_bind(source, target)?) }
}

pub fn unbind_volume(target: &Path) -> io::Result<()> {
    if !target.try_exists()? {
        return Ok(());
    }
    while is_mounted(target)? {
        unmount(target, UnmountFlags::NOFOLLOW)?;
    }
    fs::remove_dir(target)
}

/// Whether any of the agent's directories is mounted below `directory`.
pub fn has_volume_below(directory: &Path) -> io::Result<bool> {
    let is_agent_volume = |line: &str| {
        let mut paths = line.split(' ').skip(3);
        paths.next().is_some_and(|source| source.contains("/statestore/"))
            && paths
                .next()
                .is_some_and(|target| Path::new(&target.replace("\\040", " ")).starts_with(directory))
    };
    Ok(String::from_utf8_lossy(&fs::read("/proc/self/mountinfo")?).lines().any(is_agent_volume))
}

fn is_mounted(path: &Path) -> io::Result<bool> {
    let status = statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())?;
    Ok(status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
