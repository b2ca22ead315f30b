//! Checks that a snapshot's objects still have the content that was stored.
//!
//! An object whose bytes passed through this process has a CRC. An object that the store copied, or that Flink
//! wrote to a bucket, has only its ETag. A listing returns ETags, so an intact object costs no request.

use std::collections::HashMap;

use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use object_store::ObjectMeta;

use super::{
    directory::{Archive, MAX_CONCURRENT_READS, get_etag},
    error::{ArchiveResult, bail_permanent},
    layout::is_hex,
    manifest::{File, Manifest, MarkerVersion},
    ownership::MARKER_FILE,
};
use crate::{
    engine::CheckpointLayout,
    store::{Hasher, Location},
};

/// How the ETags in a manifest relate to the store that holds the archive now.
#[derive(Clone, Copy, Default)]
struct StoreProperties {
    /// A file's ETag derives from its inode and modification time, so bit rot leaves it unchanged.
    is_file_system: bool,
    /// False if the archive was copied since, which may have changed every ETag and no content.
    is_original: bool,
    has_md5_etags: bool,
}

#[derive(Debug, PartialEq)]
enum Check<'a> {
    Intact,
    CompareCrc64(&'a str),
    CompareMd5(&'a str),
    /// The object was overwritten, either by corruption or by a repair of the pool.
    Overwritten,
    SizeOnly,
}

fn select_check<'a>(file: &'a File, actual_etag: Option<&str>, store: StoreProperties) -> Check<'a> {
    let is_unchanged = file.e_tag.is_some() && file.e_tag.as_deref() == actual_etag;
    match (&file.crc64, &file.e_tag) {
        (Some(crc64), _) if store.is_file_system || !is_unchanged => Check::CompareCrc64(crc64),
        _ if is_unchanged => Check::Intact,
        (_, Some(e_tag)) if store.has_md5_etags && is_hex(e_tag, 32) => Check::CompareMd5(e_tag),
        (_, Some(_)) if store.is_original => Check::Overwritten,
        _ => Check::SizeOnly,
    }
}

impl MarkerVersion {
    pub fn new(marker: &ObjectMeta, content: &[u8]) -> Self {
        let e_tag = get_etag(marker);
        let is_md5 = e_tag == Some(Hasher::new_md5().hash_bytes(content));
        Self { e_tag, modified_ms: marker.last_modified.timestamp_millis(), is_md5 }
    }

    fn matches(&self, marker: &ObjectMeta) -> bool {
        self.e_tag == get_etag(marker) && self.modified_ms == marker.last_modified.timestamp_millis()
    }
}

impl Archive<'_> {
    /// Fails with `ArchiveError::Permanent` if an object of the snapshot is missing or corrupt. Returns the number of objects
    /// for which only the size could be checked.
    pub(super) async fn verify_snapshot(&self, id: &str, manifest: &Manifest) -> ArchiveResult<usize> {
        let directory = self.get_snapshot_directory(id);
        let (snapshot_objects, pooled) = futures::try_join!(
            self.stores.list_recursively(&directory).err_into(),
            self.list_pooled_files(manifest)
        )?;
        let version = manifest.marker.as_ref();
        let store = StoreProperties {
            is_file_system: self.root.is_local(),
            is_original: version
                .zip(snapshot_objects.get(MARKER_FILE))
                .is_some_and(|(version, marker)| version.matches(marker)),
            has_md5_etags: version.is_some_and(|version| version.is_md5),
        };
        let (mut reads, mut size_only_count, mut pool_index) = (Vec::new(), 0, None);
        for (part, file) in
            manifest.parts.iter().flat_map(|part| part.files.iter().map(move |file| (part, file)))
        {
            let path = format!("{}/{}", part.directory, file.path);
            let actual = match file.get_pool_name() {
                Some(name) => pooled.get(name).cloned().flatten(),
                None => snapshot_objects.get(&path).map(|object| (object.size, get_etag(object))),
            };
            let Some((size, e_tag)) = actual else { bail_permanent!("{path} of {directory} is missing") };
            if size != file.size {
                bail_permanent!("{path} of {directory} has {size} bytes, expected {}", file.size);
            }
            match select_check(file, e_tag.as_deref(), store) {
                Check::Intact => {}
                Check::SizeOnly => size_only_count += 1,
                Check::CompareCrc64(expected) => reads.push((part, file, expected, false)),
                Check::CompareMd5(expected) => reads.push((part, file, expected, true)),
                Check::Overwritten => {
                    if pool_index.is_none() {
                        pool_index = Some(self.read_pool_index().await?);
                    }
                    let entry = file.get_pool_name().and_then(|name| pool_index.as_ref()?.get(name));
                    if entry.is_none_or(|entry| entry.e_tag != e_tag) {
                        let [actual, expected] =
                            [&e_tag, &file.e_tag].map(|tag| tag.as_deref().unwrap_or("none"));
                        bail_permanent!(
                            "{path} of {directory} is corrupt: its ETag is {actual}, expected {expected}"
                        );
                    }
                }
            }
        }
        let comparisons = stream::iter(reads).map(async |(part, file, expected, is_md5)| {
            let location = self.locate_file(id, &part.directory, file);
            let hasher = if is_md5 { Hasher::new_md5() } else { Hasher::new_crc64() };
            let actual = self.stores.compute_checksum(&location, file.size, hasher).await?;
            if actual != expected {
                bail_permanent!("{location} is corrupt: its checksum is {actual}, expected {expected}");
            }
            Ok(())
        });
        comparisons.buffer_unordered(MAX_CONCURRENT_READS).try_collect::<()>().await?;
        // Release 0.1.0 could write the manifest of a Spark checkpoint that lacked a state store.
        if let Some(layout) = manifest.engine.implementation().snapshot_strategy().checkpoint_layout() {
            for part in manifest.parts.iter().filter(|part| part.source.is_some()) {
                let paths: Vec<_> = part.files.iter().map(|file| file.path.as_str()).collect();
                self.verify_state_stores(layout, &paths, &directory.child(&part.directory), part.checkpoint)
                    .await?;
            }
        }
        Ok(size_only_count)
    }

    /// Fails with `ArchiveError::Permanent` if `paths` lacks a state store that `batch` of `query` wrote.
    pub(super) async fn verify_state_stores(
        &self,
        layout: &dyn CheckpointLayout,
        paths: &[&str],
        query: &Location,
        batch: i64,
    ) -> ArchiveResult<()> {
        match layout.find_missing_store(self.stores, query, batch, paths).await? {
            Some(path) => {
                bail_permanent!("{query} has no state in {path}, which batch {batch} needs")
            }
            None => Ok(()),
        }
    }

    /// Returns the size and ETag of each pooled file of `manifest`. The rest of the pool is not held in memory.
    async fn list_pooled_files<'m>(&self, manifest: &'m Manifest) -> ArchiveResult<PooledFiles<'m>> {
        let mut files: PooledFiles =
            manifest.files().filter_map(|file| Some((file.get_pool_name()?, None))).collect();
        if !files.is_empty() {
            let mut objects = self.stores.stream_objects(&self.get_pool_directory())?;
            while let Some((name, object)) = objects.try_next().await? {
                if let Some(entry) = files.get_mut(name.as_str()) {
                    *entry = Some((object.size, get_etag(&object)));
                }
            }
        }
        Ok(files)
    }
}

type PooledFiles<'m> = HashMap<&'m str, Option<(u64, Option<String>)>>;

#[cfg(test)]
mod tests {
    use super::*;

    const MD5: &str = "0123456789abcdef0123456789abcdef";

    #[test]
    fn changed_etag_is_corruption_only_in_the_original_archive() {
        let build_file = |e_tag: &str| File { e_tag: Some(e_tag.to_owned()), ..File::default() };
        let moved = StoreProperties { has_md5_etags: true, ..StoreProperties::default() };
        let original = StoreProperties { is_original: true, ..moved };
        let (single_part, multipart) = (build_file(MD5), build_file(&format!("{MD5}-2")));
        assert_eq!(select_check(&single_part, Some(MD5), original), Check::Intact);
        assert_eq!(select_check(&single_part, Some("other"), moved), Check::CompareMd5(MD5));
        assert_eq!(select_check(&multipart, Some("other"), original), Check::Overwritten);
        assert_eq!(select_check(&multipart, Some("other"), moved), Check::SizeOnly);
        // With SSE-KMS, an ETag has the form of an MD5 digest and is not one.
        assert_eq!(select_check(&single_part, Some("other"), StoreProperties::default()), Check::SizeOnly);
        assert_eq!(select_check(&File::default(), Some("other"), original), Check::SizeOnly);
    }
}
