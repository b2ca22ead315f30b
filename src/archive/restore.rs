//! Selects a snapshot, verifies it, and prepares it for a job to start from.

use std::collections::BTreeMap;

use anyhow::Context;
use jiff::Timestamp;

use super::{
    directory::Archive,
    error::{ArchiveError, ArchiveResult, bail_permanent, ensure_permanent},
    lease::LeasePurpose,
    manifest::Manifest,
    target::{RESTORE_MARKER_FILE, RestorePlan},
};
use crate::{
    engine::{CheckpointLayout, SnapshotStrategy},
    protocol::SnapshotReport,
    store::Location,
};

#[derive(clap::Args, Clone, Debug, Default)]
pub struct SnapshotSelector {
    /// The snapshot's name or id; by default the newest
    #[arg(long, conflicts_with = "before")]
    pub name: Option<String>,
    /// Select the newest snapshot taken before this time, such as 2027-01-31T09:00:00Z
    #[arg(long, value_name = "TIME")]
    pub before: Option<Timestamp>,
}

impl Archive<'_> {
    /// Writes a checkpoint copy to `target`. A savepoint takes no `target`, because the job starts from the archive.
    pub async fn restore_snapshot(
        &self,
        selector: &SnapshotSelector,
        target: Option<&Location>,
    ) -> ArchiveResult<SnapshotReport> {
        let restore = async |_| {
            let id = self.select_snapshot(selector, target).await?;
            let Some(manifest) = self.read_manifest(&id).await? else {
                bail_permanent!("the snapshot {id} was deleted")
            };
            let size_only_count = self.verify_snapshot(&id, &manifest).await?;
            if size_only_count > 0 {
                eprintln!(
                    "{size_only_count} objects of {id} were checked by size only: the manifest has no checksum \
                     for them that applies in this store"
                );
            }
            let engine = manifest.engine;
            match (engine.implementation().snapshot_strategy(), target) {
                (SnapshotStrategy::CheckpointCopy(layout), Some(target)) => {
                    self.restore_checkpoints(layout, &id, &manifest, target).await?
                }
                (SnapshotStrategy::Savepoint(_), None) => {
                    self.stores.write_object(&self.get_holds_directory().child(&id), Vec::new()).await?
                }
                (SnapshotStrategy::CheckpointCopy(_), None) => {
                    bail_permanent!("{id} is a {engine} snapshot, which requires a new checkpoint location")
                }
                (SnapshotStrategy::Savepoint(_), Some(_)) => {
                    bail_permanent!(
                        "{id} is a {engine} snapshot, which does not accept a checkpoint location"
                    )
                }
            }
            Ok(manifest.to_report(&id))
        };
        self.run_with_lease(LeasePurpose::Copying, restore).await
    }

    /// Returns the id of the newest snapshot that matches `selector`. A matching snapshot whose restore into
    /// `target` was interrupted takes precedence, because a newer one may have been taken since.
    async fn select_snapshot(
        &self,
        selector: &SnapshotSelector,
        target: Option<&Location>,
    ) -> ArchiveResult<String> {
        let interrupted_uri = match target {
            Some(target) => self.stores.read_object(&target.child(RESTORE_MARKER_FILE), 1).await?,
            None => None,
        };
        let mut candidates = Vec::new();
        for (id, result) in self.read_manifests(|id, manifest| manifest.to_report(id)).await? {
            // An unreadable manifest is an error if it may belong to the requested snapshot.
            let may_match = selector.name.as_ref().is_none_or(|name| id.starts_with(name));
            let Some(report) = (if may_match { result? } else { result.ok().flatten() }) else { continue };
            let matches_name = selector.name.as_ref().is_none_or(|name| [&report.name, &id].contains(&name));
            if matches_name && selector.before.is_none_or(|time| report.created_at < time) {
                let uri = self.get_snapshot_directory(&id).to_string();
                let was_interrupted = interrupted_uri.as_deref() == Some(uri.as_bytes());
                candidates.push((was_interrupted, report.created_at, id));
            }
        }
        if let Some((.., id)) = candidates.into_iter().max() {
            return Ok(id);
        }
        let criterion = match (&selector.name, selector.before) {
            (Some(name), _) => format!(" named {name}"),
            (_, Some(time)) => format!(" from before {time}"),
            _ => String::new(),
        };
        bail_permanent!("{} has no complete snapshot{criterion}", self.root)
    }

    /// Writes each part of the snapshot `id` to its new checkpoint directory at or below `target`.
    async fn restore_checkpoints(
        &self,
        layout: &dyn CheckpointLayout,
        id: &str,
        manifest: &Manifest,
        target: &Location,
    ) -> ArchiveResult<()> {
        let is_disjoint = !self.root.contains(target) && !target.contains(&self.root);
        ensure_permanent!(is_disjoint, "{target} overlaps the snapshots in {}", self.root);
        let part_targets = manifest.to_report(id).list_restored_directories(&self.root, Some(target));
        let (mut files, mut rewritten) = (BTreeMap::new(), BTreeMap::new());
        for (part, part_target) in manifest.parts.iter().zip(part_targets) {
            for file in &part.files {
                let from = self.locate_file(id, &part.directory, file);
                let to = part_target.join_path(&file.path);
                let content = if layout.has_absolute_paths(&file.path) {
                    let bytes = self.stores.read_object(&from, 16).await?.unwrap_or_default();
                    Some(layout.rewrite_paths(&bytes, &part_target))
                } else if file.path == layout.identity_path() {
                    let (original, restored) = futures::try_join!(
                        self.stores.read_object(&from, 1),
                        self.stores.read_object(&to, 1)
                    )?;
                    Some(layout.assign_identity(&original.unwrap_or_default(), restored.as_deref()))
                } else {
                    None
                };
                let mut size = file.size;
                if let Some(content) = content {
                    let bytes = content
                        .with_context(|| format!("cannot read {from}"))
                        .map_err(ArchiveError::Permanent)?;
                    size = bytes.len() as u64;
                    rewritten.insert(to.to_string(), bytes);
                }
                files.insert(target.get_relative_path(&to.to_string()).unwrap_or_default(), (from, to, size));
            }
        }
        let snapshot_directory = self.get_snapshot_directory(id);
        self.write_target(&RestorePlan { layout, snapshot_directory, target, files, rewritten }).await
    }
}
