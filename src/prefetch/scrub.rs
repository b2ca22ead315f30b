//! Verifies cached files against their checksums in the background.

use std::time::Duration;

use tokio::time::sleep;
use tracing::warn;

use super::{blocking::run_blocking, cache::Cache};

const SCRUB_INTERVAL: Duration = Duration::from_secs(600);
const SCRUB_BYTES_PER_SECOND: f64 = (16 << 20) as f64;
/// Limits the CPU time that a cache of many small files takes.
const MIN_FILE_INTERVAL: Duration = Duration::from_millis(250);

/// Repeatedly verifies the files that are older than `SCRUB_INTERVAL`. A corrupt file is deleted, and is
/// downloaded again after the next poll.
pub async fn scrub_forever(cache: Cache) {
    loop {
        for (key, size) in cache.list_objects().unwrap_or_default() {
            let age = cache.get_publish_time(key).and_then(|time| time.elapsed().ok());
            if age.is_some_and(|age| age < SCRUB_INTERVAL) {
                continue;
            }
            let task_cache = cache.clone();
            match run_blocking(move || task_cache.scrub_object(key)).await {
                Ok(true) => {}
                Ok(false) => warn!(file = %cache.get_object_path(key).display(), "deleted a corrupt file"),
                Err(error) => warn!(%error, "cannot scrub a file"),
            }
            sleep(Duration::from_secs_f64(size as f64 / SCRUB_BYTES_PER_SECOND).max(MIN_FILE_INTERVAL)).await;
        }
        sleep(SCRUB_INTERVAL).await;
    }
}
