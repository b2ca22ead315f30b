//! The last written version of each profile's ConfigMap of pod templates.

use std::time::Duration;

use super::ttl_cache::TtlCache;

/// The interval between checks for a modified or deleted ConfigMap.
pub const TEMPLATE_CHECK_INTERVAL: Duration = Duration::from_secs(300);
/// Exceeds `TEMPLATE_CHECK_INTERVAL`, because each check compares the ConfigMap with the previous entry.
pub const PUBLISHED_VERSION_TTL: Duration = TEMPLATE_CHECK_INTERVAL.saturating_mul(2);

/// Keyed by the profile's uid. The age of an entry is the time since the last check.
pub type PublishedTemplates = TtlCache<Option<String>, PublishedVersion>;

#[derive(Clone)]
pub struct PublishedVersion {
    /// The generation of the profile from which the templates were rendered.
    pub generation: Option<i64>,
    pub config_map_version: Option<String>,
}
