//! Validates `spec.rocksdb`, and translates it into the settings of the profile's engine.

use std::ops::RangeInclusive;

use super::{budget::validate_budget, notation::Version, presets, tuning::Tuning};
use crate::api::{
    ByteSize, EngineKind, MAX_BLOCK_SIZE, MAX_BYTES_PER_SYNC, MAX_COMPACTION_RATE, MAX_MEMORY_SIZE,
    MAX_WRITE_BUFFER_SIZE, ProfileSpec,
};

const MAX_KEY_BYTES_IN_MESSAGE: usize = 120;

impl Tuning {
    pub fn from_spec(spec: &ProfileSpec) -> Self {
        let mut tuning = Self::default();
        tuning.validate_sizes(spec);
        if tuning.errors.is_empty() {
            tuning.errors.extend(validate_budget(spec));
        }
        tuning.add_typed_fields(spec);
        tuning.add_raw_settings(spec);
        tuning.add_preset(spec);
        tuning
    }

    /// Returns a message for each setting that `version` of `engine` would silently ignore.
    pub fn list_ignored_settings(
        &self,
        engine: EngineKind,
        version: Version,
    ) -> impl Iterator<Item = String> {
        let catalog = engine.implementation().key_catalog();
        self.settings.iter().filter_map(move |(key, _)| {
            let (major, minor) = catalog.get_min_version(key).filter(|min_version| version < *min_version)?;
            Some(format!("{key} needs {engine} {major}.{minor}, so it has no effect; remove it from rocksdb"))
        })
    }

    fn validate_sizes(&mut self, spec: &ProfileSpec) {
        let rocksdb = &spec.rocksdb;
        let (kibibytes, mebibytes) = (|count: u64| ByteSize(count << 10), ByteSize::mebibytes);
        for (field, size, range) in [
            ("writeBufferSize", rocksdb.write_buffer_size, mebibytes(1)..=MAX_WRITE_BUFFER_SIZE),
            ("blockCacheSize", rocksdb.block_cache_size, mebibytes(32)..=MAX_MEMORY_SIZE),
            ("blockSize", rocksdb.block_size, kibibytes(1)..=MAX_BLOCK_SIZE),
            ("bytesPerSync", rocksdb.bytes_per_sync, kibibytes(4)..=MAX_BYTES_PER_SYNC),
            ("compactionRateLimit", rocksdb.compaction_rate_limit, mebibytes(1)..=MAX_COMPACTION_RATE),
        ] {
            self.validate_range(field, size, range);
        }
    }

    fn validate_range(&mut self, field: &str, size: Option<ByteSize>, range: RangeInclusive<ByteSize>) {
        let cause =
            format!("must be {} to {}; a number without a unit counts bytes", range.start(), range.end());
        self.reject_if(field, size.is_some_and(|size| !range.contains(&size)), cause);
    }

    fn add_typed_fields(&mut self, spec: &ProfileSpec) {
        self.add_setter("setBytesPerSync", spec.rocksdb.bytes_per_sync.map(|size| size.0));
        self.add_setter("setRateLimiter", spec.rocksdb.compaction_rate_limit.map(|rate| rate.0));
        spec.engine.implementation().translate_rocksdb_fields(spec, self);
    }

    /// Adds the entries of `rocksdb.settings`. An entry must not repeat the key of a typed field.
    fn add_raw_settings(&mut self, spec: &ProfileSpec) {
        let catalog = spec.engine.implementation().key_catalog();
        for (key, value) in &spec.rocksdb.settings {
            let is_typed = self.settings.iter().any(|(typed_key, _)| typed_key == key);
            let field = format!("settings[{:?}]", &key[..key.floor_char_boundary(MAX_KEY_BYTES_IN_MESSAGE)]);
            match catalog.normalize_value(key, value) {
                Ok(_) if is_typed => {
                    self.reject_if(&field, true, "is set by a field of rocksdb too; keep one")
                }
                Ok(value) => self.settings.push((key.clone(), value)),
                Err(cause) => self.reject_if(&field, true, cause),
            }
        }
    }

    /// Adds the preset's values for the keys that the profile does not set. They override the job's values only
    /// if the profile names the preset.
    fn add_preset(&mut self, spec: &ProfileSpec) {
        let balanced = spec.engine.implementation().build_balanced_preset(&spec.rocksdb);
        let rocksdb = presets::build_fields(&spec.rocksdb, balanced);
        let mut preset = Self::default();
        preset.add_typed_fields(&ProfileSpec { rocksdb, ..spec.clone() });
        preset.settings.retain(|(key, _)| self.settings.iter().all(|(user_key, _)| user_key != key));
        preset.setters.retain(|(name, _)| self.setters.iter().all(|(user_name, _)| user_name != name));
        if spec.rocksdb.preset.is_some() { &mut self.settings } else { &mut self.defaults }
            .extend(preset.settings);
        self.setters.extend(preset.setters);
        presets::list_setters(&spec.rocksdb).for_each(|(name, value)| self.add_setter(name, Some(value)));
    }
}
