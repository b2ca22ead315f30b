//! A concurrent map whose entries expire a fixed time after their last write.

use std::{hash::Hash, sync::Arc, time::Duration};

use moka::sync::Cache;
use tokio::time::Instant;

/// moka frees expired entries by the system clock. Reads also check the age by Tokio's clock, which a test can advance.
pub struct TtlCache<K, V> {
    entries: Cache<K, TtlEntry<V>>,
    ttl: Duration,
}

#[derive(Clone)]
pub struct TtlEntry<V> {
    pub value: V,
    written_at: Instant,
}

impl<V> TtlEntry<V> {
    fn new(value: V) -> Self {
        Self { value, written_at: Instant::now() }
    }

    pub fn age(&self) -> Duration {
        self.written_at.elapsed()
    }
}

impl<K: Clone + Eq + Hash + Send + Sync + 'static, V: Clone + Send + Sync + 'static> TtlCache<K, V> {
    pub fn new(ttl: Duration) -> Self {
        Self { entries: Cache::builder().time_to_live(ttl).build(), ttl }
    }

    pub fn get(&self, key: &K) -> Option<TtlEntry<V>> {
        self.entries.get(key).filter(|entry| !self.is_expired(entry))
    }

    /// Inserts or replaces the value of `key`, and restarts its TTL.
    pub fn insert(&self, key: K, value: V) {
        self.entries.insert(key, TtlEntry::new(value));
    }

    /// Returns the value of `key`, and computes it if it is absent. Concurrent callers share one computation.
    pub fn get_or_insert_with(&self, key: K, compute_value: impl FnOnce() -> V) -> V {
        let create_entry = || TtlEntry::new(compute_value());
        let selector = self.entries.entry(key);
        selector.or_insert_with_if(create_entry, |entry| self.is_expired(entry)).into_value().value
    }

    /// Yields the keys and values in arbitrary order.
    pub fn iter(&self) -> impl Iterator<Item = (K, V)> {
        let live_entries = self.entries.iter().filter(|(_, entry)| !self.is_expired(entry));
        live_entries.map(|(key, entry)| (Arc::unwrap_or_clone(key), entry.value))
    }

    fn is_expired(&self, entry: &TtlEntry<V>) -> bool {
        entry.age() >= self.ttl
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const TTL: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn entry_expires_one_ttl_after_its_last_write() {
        let cache = TtlCache::new(TTL);
        cache.insert("read", 1);
        cache.insert("rewritten", 2);
        advance(TTL / 2).await;
        assert_eq!(cache.get(&"read").map(|entry| (entry.value, entry.age())), Some((1, TTL / 2)));
        cache.insert("rewritten", 3);
        advance(TTL / 2).await;
        assert!(cache.get(&"read").is_none());
        assert_eq!(cache.iter().collect::<Vec<_>>(), [("rewritten", 3)]);
    }

    #[tokio::test(start_paused = true)]
    async fn value_is_recomputed_only_after_it_expires() {
        let cache = TtlCache::new(TTL);
        assert_eq!([cache.get_or_insert_with((), || 1), cache.get_or_insert_with((), || 2)], [1, 1]);
        advance(TTL).await;
        assert_eq!(cache.get_or_insert_with((), || 3), 3);
    }
}
