//! Keeps the inventory consistent with the disk, and the cache within the disk space that it may use.

use std::{
    io,
    time::{Duration, Instant, SystemTime},
};

use super::{
    cache::{Cache, CacheKey},
    error::PrefetchError,
    inventory::Inventory,
    options::PrefetchOptions,
};

/// A directory's mtime is too coarse to show a change that directly follows a listing.
const MAX_LISTING_AGE: Duration = Duration::from_secs(60);

pub struct DiskManager {
    cache: Cache,
    is_following: bool,
    max_size_bytes: Option<u64>,
    headroom_percent: u8,
    /// `Announcement::reserved_bytes`.
    pub reserved_bytes: u64,
    /// When the objects were last listed, and their directory's mtime before that.
    last_listing: Option<(Instant, SystemTime)>,
    /// The inventory's revision after the last deletion of unplanned files.
    swept_revision: Option<u64>,
}

impl DiskManager {
    pub fn new(cache: Cache, options: &PrefetchOptions) -> Self {
        Self {
            cache,
            is_following: options.follow,
            max_size_bytes: options.max_size.map(|size| size.0),
            headroom_percent: options.headroom_percent,
            reserved_bytes: 0,
            last_listing: None,
            swept_revision: None,
        }
    }

    /// Returns the size limit of the plan. A follower also limits it to the available disk space, so that it
    /// caches some partitions completely.
    pub fn compute_max_bytes(&self, inventory: &Inventory) -> Option<u64> {
        let measure_available_bytes = || {
            let space = self.cache.measure_disk_space().ok()?;
            let used_bytes = inventory.stored_bytes() + self.cache.measure_partial_bytes().ok()?;
            let headroom_bytes = space.compute_headroom_bytes(self.headroom_percent);
            Some(
                (used_bytes + space.free_bytes)
                    .saturating_sub(headroom_bytes)
                    .saturating_sub(self.reserved_bytes),
            )
        };
        self.max_size_bytes.into_iter().chain(self.is_following.then(measure_available_bytes).flatten()).min()
    }

    /// Fails unless `byte_count` more bytes leave the headroom free.
    pub fn check_free_space(&self, byte_count: u64) -> Result<(), PrefetchError> {
        let space = self.cache.measure_disk_space().map_err(PrefetchError::CacheUnusable)?;
        let headroom_percent = self.headroom_percent;
        if byte_count + space.compute_headroom_bytes(headroom_percent) > space.free_bytes {
            return Err(PrefetchError::DiskFull { headroom_percent });
        }
        Ok(())
    }

    pub fn is_disk_low(&self) -> bool {
        matches!(self.check_free_space(0), Err(PrefetchError::DiskFull { .. }))
    }

    /// Lists the objects if their directory has changed. Anyone may delete from the cache, so the listing
    /// overrides the record of finished downloads.
    pub fn refresh_inventory(&mut self, inventory: &mut Inventory) -> io::Result<()> {
        self.cache.create_directories()?;
        let changed_at = self.cache.get_objects_change_time()?;
        let is_current =
            |(listed_at, time): (Instant, _)| time == changed_at && listed_at.elapsed() < MAX_LISTING_AGE;
        if self.last_listing.is_some_and(is_current) {
            return Ok(());
        }
        let keys = self.cache.list_object_keys()?;
        inventory.retain_objects(|key| keys.contains(&key));
        for key in keys {
            if !inventory.has_object(key)
                && let Some(size) = self.cache.get_object_size(key)
            {
                inventory.insert_object(key, size);
            }
        }
        // An aborted download leaves a partial file, and does not change the inventory.
        (self.last_listing, self.swept_revision) = (Some((Instant::now(), changed_at)), None);
        Ok(())
    }

    pub fn delete_unplanned_files(
        &mut self,
        inventory: &mut Inventory,
        is_downloading: impl Fn(CacheKey) -> bool,
    ) -> io::Result<()> {
        if self.swept_revision != Some(inventory.revision()) {
            self.cache
                .retain_files(|key| inventory.plan().files.contains_key(&key) || is_downloading(key))?;
            inventory.remove_unplanned_objects();
            self.swept_revision = Some(inventory.revision());
        }
        Ok(())
    }
}
