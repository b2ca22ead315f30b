//! Records which objects in a snapshot's directory statestore wrote, and deletes only those.

use std::collections::{BTreeMap, BTreeSet};

use object_store::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::{
    directory::{Archive, MANIFEST_FILE, MAX_MANIFEST_MIB},
    error::{ArchiveResult, bail_permanent},
    manifest::Manifest,
};
use crate::{engine, store::Location};

pub const MARKER_FILE: &str = "statestore.json";

/// The proof of ownership while a snapshot has no manifest: before it is complete, and during its deletion.
/// Paths are relative to the snapshot's directory.
#[derive(Serialize, Deserialize, Default)]
#[serde(rename_all = "camelCase")]
pub struct Marker {
    owned_directories: BTreeSet<String>,
    owned_files: BTreeSet<String>,
}

impl Marker {
    pub fn from_directories(names: impl IntoIterator<Item = String>) -> Self {
        Self { owned_directories: names.into_iter().collect(), ..Self::default() }
    }

    fn from_manifest(manifest: &Manifest) -> Self {
        let paths = manifest.parts.iter().flat_map(|part| {
            let files = part.files.iter().filter(|file| !file.pooled);
            files.map(move |file| format!("{}/{}", part.directory, file.path))
        });
        Self { owned_files: paths.collect(), ..Self::default() }
    }

    fn owns_path(&self, path: &str) -> bool {
        self.owned_files.contains(path)
            || path.split_once('/').is_some_and(|(directory, _)| self.owned_directories.contains(directory))
    }
}

/// S3A and Presto write an empty object for each directory, which a listing shows as a file.
fn is_directory_object(path: &str, objects: &BTreeMap<String, ObjectMeta>) -> bool {
    let prefix = format!("{path}/");
    let has_children =
        objects.range(prefix.clone()..).next().is_some_and(|(next, _)| next.starts_with(&prefix));
    objects.get(path).is_some_and(|object| object.size == 0)
        && (path.is_empty() || has_children || engine::is_savepoint_directory(path))
}

/// Whether `name` is the temporary file that an interrupted write of the manifest or the marker leaves on HDFS.
pub(super) fn is_temporary_metadata(name: &str) -> bool {
    let parts = name.strip_prefix('.').and_then(|rest| rest.rsplit_once(".tmp."));
    parts.is_some_and(|(name, index)| {
        [MANIFEST_FILE, MARKER_FILE].contains(&name) && index.parse::<u32>().is_ok()
    })
}

impl Archive<'_> {
    /// Returns `None` if the marker is absent, or if another program wrote a file with the same name.
    pub(super) async fn read_marker(&self, id: &str) -> ArchiveResult<Option<Marker>> {
        let bytes = self
            .stores
            .read_object(&self.get_snapshot_directory(id).child(MARKER_FILE), MAX_MANIFEST_MIB)
            .await?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// Returns the serialized `marker`.
    pub(super) async fn write_marker(&self, id: &str, marker: &Marker) -> ArchiveResult<Vec<u8>> {
        let bytes = serde_json::to_vec(marker)?;
        self.stores.write_object(&self.get_snapshot_directory(id).child(MARKER_FILE), bytes.clone()).await?;
        Ok(bytes)
    }

    /// Deletes the objects that an interrupted command wrote for the snapshot `id`. Fails if other objects remain.
    pub(super) async fn reset_directory(&self, id: &str) -> ArchiveResult<()> {
        let directory = self.get_snapshot_directory(id);
        let marker = self.read_marker(id).await?;
        let foreign = self.delete_owned_objects(&directory, marker.as_ref(), |_| false).await?;
        if let Some(path) = foreign.first() {
            bail_permanent!("{directory} contains {path}, which is not part of a snapshot; use another --id");
        }
        Ok(())
    }

    /// Deletes the snapshot `id` and any savepoint that Flink left in its directory. Returns the paths of the
    /// foreign objects that remain there.
    pub(super) async fn delete_snapshot(
        &self,
        id: &str,
        manifest: Option<&Manifest>,
    ) -> ArchiveResult<Vec<String>> {
        let directory = self.get_snapshot_directory(id);
        let marker = match manifest.map(Marker::from_manifest) {
            Some(marker) => self.write_marker(id, &marker).await.map(|_| Some(marker))?,
            None => self.read_marker(id).await?,
        };
        if marker.is_some() {
            self.stores.delete_objects(&directory, [MANIFEST_FILE]).await?;
        }
        self.delete_owned_objects(&directory, marker.as_ref(), engine::is_savepoint_file).await
    }

    /// Deletes the savepoints of `id` other than `adopted`, which a failed JobManager left unfinished.
    pub(super) async fn delete_abandoned_savepoints(
        &self,
        id: &str,
        adopted: &[String],
    ) -> ArchiveResult<()> {
        let directory = self.get_snapshot_directory(id);
        for name in self.stores.list_directory(&directory).await?.directories {
            if engine::is_savepoint_directory(&name) && !adopted.contains(&name) {
                let is_owned = |path: &str| engine::is_savepoint_file(&format!("{name}/{path}"));
                self.delete_owned_objects(&directory.child(&name), None, is_owned).await?;
            }
        }
        Ok(())
    }

    /// Deletes the objects that `marker` or `is_owned` selects, and then the marker. Returns the remaining paths.
    async fn delete_owned_objects(
        &self,
        directory: &Location,
        marker: Option<&Marker>,
        is_owned: impl Fn(&str) -> bool,
    ) -> ArchiveResult<Vec<String>> {
        let objects = self.stores.list_recursively(directory).await?;
        let (owned, foreign): (Vec<_>, Vec<_>) = objects
            .keys()
            .filter(|path| !(is_directory_object(path, &objects) || marker.is_some() && *path == MARKER_FILE))
            .partition(|path| {
                is_owned(path)
                    || is_temporary_metadata(path)
                    || marker.is_some_and(|marker| marker.owns_path(path))
            });
        self.stores.delete_objects(directory, owned).await?;
        if foreign.is_empty() {
            self.stores.delete_directory(directory).await?;
        } else if marker.is_some() {
            self.stores.delete_objects(directory, [MARKER_FILE]).await?;
        }
        Ok(foreign.into_iter().cloned().collect())
    }
}
