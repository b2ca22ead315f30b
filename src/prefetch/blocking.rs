//! Keeps blocking file I/O off the async worker threads.

use std::io;

pub async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(operation).await?
}
