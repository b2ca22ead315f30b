//! Finds a user-defined disk on which a job keeps RocksDB. The agent's volume can be a directory on a small
//! root disk, so RocksDB is never moved off a user-defined disk.

use std::path::Path;

use k8s_openapi::api::core::v1::{Container, PodSpec, Volume, VolumeMount};

use crate::api::names::CSI_DRIVER;

/// Returns the container's writable mounts of user-defined disks.
pub fn list_disk_mounts<'a>(
    pod: &'a PodSpec,
    container: &'a Container,
) -> impl Iterator<Item = &'a VolumeMount> {
    container.volume_mounts.iter().flatten().filter(|mount| is_disk_mount(pod, mount))
}

/// Returns the mount that holds `directory`, if that mount is a user-defined disk.
pub fn find_disk_mount<'a>(
    pod: &PodSpec,
    container: &'a Container,
    directory: &str,
) -> Option<&'a VolumeMount> {
    let mounts = container.volume_mounts.iter().flatten();
    mounts
        .filter(|mount| Path::new(directory).starts_with(&mount.mount_path))
        .max_by_key(|mount| Path::new(&mount.mount_path).components().count())
        .filter(|mount| is_disk_mount(pod, mount))
}

fn is_disk_mount(pod: &PodSpec, mount: &VolumeMount) -> bool {
    mount.read_only != Some(true)
        && pod.volumes.iter().flatten().any(|volume| volume.name == mount.name && is_disk(volume))
}

/// Returns whether `volume` is writable storage other than the kubelet's disk and the node agent's.
pub fn is_disk(volume: &Volume) -> bool {
    if let Some(empty_dir) = &volume.empty_dir {
        return empty_dir.medium.as_deref().is_some_and(|medium| !medium.is_empty());
    }
    if let Some(csi) = &volume.csi {
        return csi.driver != CSI_DRIVER && csi.read_only != Some(true);
    }
    let is_read_only = volume.config_map.is_some()
        || volume.secret.is_some()
        || volume.projected.is_some()
        || volume.downward_api.is_some()
        || volume.image.is_some();
    // The API server makes a volume without a source an emptyDir.
    !is_read_only && *volume != Volume { name: volume.name.clone(), ..Volume::default() }
}
