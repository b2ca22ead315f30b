//! Mutual exclusion across processes and clusters. Each holder writes a lease file and then lists the others,
//! which requires only list-after-write consistency from the store.

use std::time::Duration;

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    error::{ArchiveError, ArchiveResult},
    layout::is_hex,
};
use crate::store::{Location, Stores};

const RENEW_INTERVAL: Duration = Duration::from_secs(5);
/// A holder that cannot renew its lease for this long stops, well before `LEASE_TTL_SECONDS` has passed.
const RENEW_TIMEOUT: Duration = Duration::from_secs(30);
const LEASE_TTL_SECONDS: i64 = 45;
/// Some stores truncate modification times to seconds.
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LeasePurpose {
    /// Reading a snapshot. Any number of holders may do so.
    Copying,
    /// Writing a snapshot, the pool and its index.
    Taking,
    Pruning,
    /// Writing a restore's target. This lease is in the target, because two archives may restore into it.
    Restoring,
}

impl LeasePurpose {
    /// Returns the text before and after the holder's id in a lease's name. This is a stored format:
    /// release 0.1.0 in another cluster recognizes `Pruning-`, and treats every other lease as a copy.
    fn get_affixes(self) -> (&'static str, &'static str) {
        match self {
            Self::Copying => ("Copying-", ""),
            Self::Taking => ("Copying-", "-exclusive"),
            Self::Pruning => ("Pruning-", ""),
            Self::Restoring => ("_statestore-lease-", ""),
        }
    }

    /// Returns `None` for an object that is not a lease.
    pub fn from_object(name: &str, size: u64) -> Option<Self> {
        [Self::Copying, Self::Taking, Self::Pruning, Self::Restoring].into_iter().find(|purpose| {
            let (prefix, suffix) = purpose.get_affixes();
            let holder = name.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix));
            size == 0 && holder.is_some_and(|holder| is_hex(holder, 32))
        })
    }

    fn conflicts_with(self, other: Self) -> bool {
        self == Self::Pruning || other == Self::Pruning || self == other && self != Self::Copying
    }
}

/// The store's clock, which all clusters share, as read from the modification time of a lease.
#[derive(Clone, Copy)]
pub struct StoreClock {
    store_time: Timestamp,
    read_at: Instant,
}

impl StoreClock {
    /// Returns the local time, which is more precise, only if it agrees with the store's.
    pub fn get_time(&self) -> Timestamp {
        let (local, store) = (Timestamp::now(), self.store_time + self.read_at.elapsed());
        if local.duration_since(store).abs() < CLOCK_TOLERANCE { local } else { store }
    }
}

/// Waits for a lease in `directory`, and renews it while `operation` runs.
pub async fn run_with_lease<T>(
    stores: &Stores,
    directory: &Location,
    purpose: LeasePurpose,
    operation: impl AsyncFnOnce(StoreClock) -> ArchiveResult<T>,
) -> ArchiveResult<T> {
    let (prefix, suffix) = purpose.get_affixes();
    let name = format!("{prefix}{:032x}{suffix}", fastrand::u128(..));
    let file = directory.child(&name);
    let clock = loop {
        let read_at = Instant::now();
        stores.write_object(&file, Vec::new()).await?;
        let (store_time, mut conflicts) = match list_live_leases(stores, directory, &name).await {
            Ok(listing) => listing,
            Err(error) => {
                stores.delete_objects(directory, [&name]).await.ok();
                return Err(error);
            }
        };
        conflicts.retain(|other| purpose.conflicts_with(*other));
        if conflicts.is_empty() {
            break StoreClock { store_time, read_at };
        }
        // Two waiters that both kept their leases would deadlock.
        if purpose == LeasePurpose::Pruning || conflicts.contains(&purpose) {
            stores.delete_objects(directory, [&name]).await?;
        }
        sleep(Duration::from_millis(fastrand::u64(500..1500))).await;
    };
    let renew_until_failure = async {
        let mut renewed_at = clock.read_at;
        loop {
            let renewal = async {
                sleep(RENEW_INTERVAL).await;
                let started_at = Instant::now();
                stores.write_object(&file, Vec::new()).await.map(|()| started_at)
            };
            match timeout_at(renewed_at + RENEW_TIMEOUT, renewal).await {
                Ok(result) if renewed_at.elapsed() < RENEW_TIMEOUT => {
                    renewed_at = result.unwrap_or(renewed_at)
                }
                _ => {
                    break anyhow::anyhow!(
                        "cannot renew the lease {file}, which excludes concurrent operations"
                    );
                }
            }
        }
    };
    let result = tokio::select! {
        biased;
        error = renew_until_failure => Err(ArchiveError::Transient(error)),
        result = Box::pin(operation(clock)) => result,
    };
    stores.delete_objects(directory, [&name]).await.ok();
    result
}

/// Returns the modification time of the lease `own_name` and the purposes of the other live leases.
/// Deletes expired leases.
async fn list_live_leases(
    stores: &Stores,
    directory: &Location,
    own_name: &str,
) -> ArchiveResult<(Timestamp, Vec<LeasePurpose>)> {
    let mut objects = stores.list_directory(directory).await?.files;
    let own_lease = objects.remove(own_name);
    let now = own_lease
        .with_context(|| format!("{directory} does not list the lease {own_name}, which was just written"))?
        .last_modified;
    let (mut live, mut expired) = (Vec::new(), Vec::new());
    for (name, object) in objects {
        let Some(purpose) = LeasePurpose::from_object(&name, object.size) else { continue };
        if now.timestamp() - object.last_modified.timestamp() > LEASE_TTL_SECONDS {
            expired.push(name);
        } else {
            live.push(purpose);
        }
    }
    stores.delete_objects(directory, expired).await?;
    let now = Timestamp::from_millisecond(now.timestamp_millis()).context("invalid modification time")?;
    Ok((now, live))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Other releases list these names in a shared bucket, so they are a stored format.
    #[test]
    fn lease_file_names_are_unchanged() {
        let id = "0123456789abcdef0123456789abcdef";
        for (name, purpose) in [
            (format!("Copying-{id}"), LeasePurpose::Copying),
            (format!("Copying-{id}-exclusive"), LeasePurpose::Taking),
            (format!("Pruning-{id}"), LeasePurpose::Pruning),
            (format!("_statestore-lease-{id}"), LeasePurpose::Restoring),
        ] {
            assert_eq!(LeasePurpose::from_object(&name, 0), Some(purpose), "{name}");
        }
    }
}
