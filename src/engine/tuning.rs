//! The result of translating `spec.rocksdb` for one engine.

use std::fmt::Display;

use super::notation::Setting;
use crate::api::{Compaction, Compression, validation::FieldError};

/// Lists the setters that the hook calls on RocksDB's options.
const SETTERS_VARIABLE: &str = "STATESTORE_ROCKSDB";

#[derive(Default)]
pub struct Tuning {
    /// Engine settings that override the job's.
    pub settings: Vec<Setting>,
    /// Engine settings that the job's override.
    pub defaults: Vec<Setting>,
    /// The hook's setters, for the RocksDB options that the engine has no key for.
    pub(super) setters: Vec<Setting>,
    /// The fields that are invalid, or that the engine does not support.
    pub errors: Vec<FieldError>,
}

impl Tuning {
    /// Returns the name and value of the environment variable that passes `setters` to the hook.
    pub fn build_setters_variable(&self) -> Option<(&'static str, String)> {
        (!self.setters.is_empty()).then(|| (SETTERS_VARIABLE, format_hook_settings(&self.setters)))
    }

    pub(super) fn add_setting(&mut self, prefix: &str, name: &str, value: Option<impl Display>) {
        self.settings.extend(value.map(|value| (format!("{prefix}{name}"), value.to_string())));
    }

    pub(super) fn add_setter(&mut self, name: &str, value: Option<impl Display>) {
        self.setters.extend(value.map(|value| (name.to_owned(), value.to_string())));
    }

    /// Adds an error for `spec.rocksdb.<field>` if `is_invalid`.
    pub(super) fn reject_if(&mut self, field: &str, is_invalid: bool, cause: impl Into<String>) {
        self.errors.extend(is_invalid.then(|| FieldError::from_rocksdb_field(field, cause.into())));
    }
}

/// Formats `settings` as the value of an environment variable. No key or value contains a space.
pub fn format_hook_settings(settings: &[Setting]) -> String {
    settings.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

/// Returns the constant of RocksDB's Java enum `CompactionStyle`.
pub fn get_compaction_name(compaction: Compaction) -> &'static str {
    match compaction {
        Compaction::Level => "LEVEL",
        Compaction::Universal => "UNIVERSAL",
    }
}

/// Returns the constant of RocksDB's Java enum `CompressionType`.
pub fn get_compression_name(compression: Compression) -> &'static str {
    match compression {
        Compression::None => "NO_COMPRESSION",
        Compression::Snappy => "SNAPPY_COMPRESSION",
        Compression::Lz4 => "LZ4_COMPRESSION",
        Compression::Zstd => "ZSTD_COMPRESSION",
    }
}
