//! Wakes the event loop when a hook writes a request or the agent writes a control file.

use std::{future::pending, io};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::net::unix::pipe::Receiver;
use tracing::warn;

use super::cache::Cache;

pub struct CacheEvents {
    cache: Cache,
    /// `None` if the node has no inotify instance left. `AsyncFd` has no safe constructor, and `Receiver` reads any
    /// non-blocking descriptor.
    inotify: Option<Receiver>,
    is_watching: bool,
}

impl CacheEvents {
    pub fn new(cache: Cache) -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .map_err(io::Error::from)
            .and_then(Receiver::from_owned_fd_unchecked)
            .inspect_err(|error| warn!(%error, "cannot use inotify; polling for the hooks' requests"));
        Self { cache, inotify: inotify.ok(), is_watching: false }
    }

    /// If false, `wait_for_event` misses changes, and the caller must poll for them.
    pub fn is_watching(&self) -> bool {
        self.is_watching
    }

    /// A watch ends with its directory, and the cache may be deleted at any moment, so every poll calls this.
    pub fn renew_watches(&mut self) {
        self.is_watching = self.inotify.as_ref().is_some_and(|descriptor| {
            let request_flags = WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO;
            inotify::add_watch(descriptor, self.cache.get_root_path(), WatchFlags::MOVED_TO).is_ok()
                && inotify::add_watch(descriptor, self.cache.get_requests_path(), request_flags).is_ok()
        });
    }

    pub async fn wait_for_event(&self) {
        let Some(inotify) = &self.inotify else { return pending().await };
        while inotify.readable().await.is_ok() {
            match inotify.try_read(&mut [0; 4096]) {
                Ok(_) => return,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(_) => break,
            }
        }
        pending().await
    }
}
