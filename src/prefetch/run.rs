//! The event loop of `statestore prefetch`.

use std::{
    fs::File,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use futures::future::OptionFuture;
use tokio::{
    task::{JoinError, JoinHandle, JoinSet},
    time::{sleep, sleep_until},
};

use super::{
    blocking::run_blocking,
    cache::Cache,
    cache_events::CacheEvents,
    options::PrefetchOptions,
    prefetcher::Prefetcher,
    scrub::scrub_forever,
    watcher::{PollResult, Watcher},
};
use crate::{
    api::ByteSize,
    protocol::FollowerStatus,
    store::{Location, Stores},
};

const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(200);
const HOOK_REQUEST_INTERVAL: Duration = Duration::from_millis(20);
/// Applies instead while no restore is in progress, and `CacheEvents` reports new requests.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);
const STATUS_INTERVAL: Duration = Duration::from_millis(500);
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// Fills `directory`, and calls `on_status` twice a second. Without `options.follow`, returns once the cache is
/// complete, or with the error that prevents that.
pub async fn run(
    locations: Vec<Location>,
    directory: &Path,
    options: PrefetchOptions,
    mut on_status: impl FnMut(&FollowerStatus),
) -> Result<FollowerStatus> {
    let cache = Cache::new(directory);
    let _lock = acquire_lock(&cache, directory, options.follow).await?;
    let mut background_tasks = JoinSet::new();
    if options.follow {
        background_tasks.spawn(scrub_forever(cache.clone()));
    } else {
        let cache = cache.clone();
        run_blocking(move || {
            cache.list_objects()?.into_keys().try_for_each(|key| cache.scrub_object(key).map(drop))
        })
        .await?;
    }

    let stores = Arc::new(Stores::default());
    let mut prefetcher = Prefetcher::new(cache.clone(), stores.clone(), options.clone());
    let was_failing = cache.read_status().error.is_some();
    // The watcher is either here or in `running_poll`, so that a slow store does not block this loop.
    let mut idle_watcher = Some(Watcher::new(stores, locations, &options, was_failing));
    let mut running_poll: Option<JoinHandle<(Watcher, PollResult)>> = None;
    let (mut polled_at, mut signals_read_at, mut reported_at) =
        (None::<Instant>, None::<Instant>, Instant::now());
    let (mut events, mut served_at) = (CacheEvents::new(cache.clone()), Instant::now());
    events.renew_watches();
    loop {
        let now = Instant::now();
        let are_signals_due =
            options.follow && signals_read_at.is_none_or(|time| now - time >= SIGNAL_INTERVAL);
        if let Some(watcher) = idle_watcher.as_mut().filter(|_| are_signals_due) {
            let announcement = cache.read_announcement();
            watcher.update_signals(&announcement, cache.is_unthrottled(), now);
            prefetcher.apply_commands(&announcement);
            signals_read_at = Some(now);
        }
        let is_poll_due = |watcher: &mut Watcher| {
            polled_at.is_none_or(|time| {
                prefetcher.is_poll_due(now - time) || options.follow && watcher.has_due_poll(now)
            })
        };
        if let Some(mut watcher) = idle_watcher.take_if(is_poll_due) {
            let input = prefetcher.start_poll();
            running_poll = Some(tokio::spawn(async move {
                let result = watcher.poll_locations(input).await;
                (watcher, result)
            }));
        }
        let is_idle = events.is_watching() && !prefetcher.is_serving_restore();
        let tick_at = served_at + if is_idle { IDLE_INTERVAL } else { HOOK_REQUEST_INTERVAL };
        let should_serve_requests = tokio::select! {
            Some(joined) = OptionFuture::from(running_poll.as_mut()) => {
                let (watcher, result) = joined?;
                (idle_watcher, running_poll, polled_at) = (Some(watcher), None, Some(Instant::now()));
                prefetcher.apply_poll_result(result)?;
                events.renew_watches();
                true
            }
            Some(joined) = prefetcher.join_next_download() => {
                if !joined.as_ref().is_err_and(JoinError::is_cancelled) {
                    let (key, result) = joined?;
                    prefetcher.finish_download(key, result);
                }
                false
            }
            () = events.wait_for_event() => {
                signals_read_at = None;
                true
            }
            () = sleep_until(tick_at.into()) => true,
        };
        if should_serve_requests {
            prefetcher.serve_hook_requests();
            served_at = Instant::now();
        }
        prefetcher.start_downloads();

        let is_complete = !options.follow && idle_watcher.is_some() && prefetcher.is_complete();
        if is_complete || reported_at.elapsed() >= STATUS_INTERVAL {
            reported_at = Instant::now();
            let status = prefetcher.build_status();
            on_status(&status);
            if is_complete {
                let excess = ByteSize(status.excess_bytes).format_rounded();
                ensure!(
                    status.excess_bytes == 0,
                    "{excess} of the checkpoint do not fit in the cache's size"
                );
                return Ok(status);
            }
            prefetcher.publish_status(&status);
        }
    }
}

/// With `should_wait`, waits for the holder of the lock, which is the follower that this one replaces.
async fn acquire_lock(cache: &Cache, directory: &Path, should_wait: bool) -> Result<File> {
    loop {
        match cache.try_lock().with_context(|| format!("cannot use {} as a cache", directory.display()))? {
            Some(lock) => return Ok(lock),
            None if should_wait => sleep(LOCK_RETRY_INTERVAL).await,
            None => bail!("another prefetch is filling {}", directory.display()),
        }
    }
}
