//! The keys that `rocksdb.settings` accepts. They are validated here because the engines ignore unknown keys.

use serde_json::Value;

use super::notation::{Version, parse_memory_size, parse_version, split_unit};
use crate::api::MAX_MEMORY_SIZE;

const MAX_KEY_BYTES: usize = 200;
/// The units that every engine accepts.
const TIME_UNITS: [&str; 7] = ["", "ms", "s", "m", "min", "h", "d"];
const SIZE_UNITS: [&str; 10] = ["", "b", "k", "kb", "m", "mb", "g", "gb", "t", "tb"];

/// The content of an engine's `keys.txt`.
#[derive(Clone, Copy)]
pub struct KeyCatalog(pub &'static str);

impl KeyCatalog {
    fn list_entries(self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.0.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(' '))
    }

    fn find_entry(self, key: &str) -> Option<&'static str> {
        self.list_entries().find(|(known_key, _)| *known_key == key).map(|(_, entry)| entry)
    }

    /// Returns the first engine version that has `key`, or `None` if all supported versions have it.
    pub fn get_min_version(self, key: &str) -> Option<Version> {
        parse_version(self.find_entry(key)?.split_once(' ')?.1)
    }

    /// Returns `value` as a single word that the engine can parse, or the reason why `key` or `value` is
    /// invalid.
    pub fn normalize_value(self, key: &str, value: &Value) -> Result<String, String> {
        let entry = self.find_entry(key).ok_or_else(|| self.describe_unknown_key(key))?;
        if let Some(cause) = entry.strip_prefix("! ") {
            return Err(cause.to_owned());
        }
        let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase());
        let (amount, unit) = split_unit(&text);
        let (normalized, unit) = (format!("{amount}{}", unit.trim()), unit.trim());
        let (is_valid, expected) = match entry.split(' ').next().unwrap_or_default() {
            "boolean" => (text.parse::<bool>().is_ok(), "true or false"),
            "integer" => (text.parse::<i32>().is_ok(), "an integer"),
            "number" => (text.parse().is_ok_and(f64::is_finite), "a number"),
            "size" => (
                SIZE_UNITS.contains(&unit)
                    && parse_memory_size(&normalized).is_some_and(|bytes| bytes <= MAX_MEMORY_SIZE.0),
                "a size such as 64mb, and at most 4tb",
            ),
            "duration" => (TIME_UNITS.contains(&unit) && amount.parse::<u32>().is_ok(), "a time such as 30s"),
            choices => {
                let matched = choices.split('|').find(|choice| choice.eq_ignore_ascii_case(&text));
                let cause = || format!("must be one of {}", choices.replace('|', ", "));
                return matched.map(str::to_owned).ok_or_else(cause);
            }
        };
        if is_valid { Ok(normalized) } else { Err(format!("must be {expected}")) }
    }

    fn describe_unknown_key(self, key: &str) -> String {
        let key = key[..key.floor_char_boundary(MAX_KEY_BYTES)].to_lowercase();
        let name = key.rsplit('.').next().unwrap_or_default();
        // The most common mistake is a correct name under a wrong prefix, so such a match ranks above a typo.
        let compute_rank = |known_key: &str| {
            let known_key = known_key.to_lowercase();
            let has_same_name = name.len() > 8 && known_key.rsplit('.').next() == Some(name);
            (!has_same_name, strsim::levenshtein(&known_key, &key))
        };
        match self.list_entries().map(|(known_key, entry)| (compute_rank(known_key), known_key, entry)).min()
        {
            Some(((has_other_name, edit_count), known_key, entry))
                if !has_other_name || edit_count <= key.len() / 3 =>
            {
                match entry.strip_prefix("! ") {
                    Some(cause) => format!("is not a key; {known_key} {cause}"),
                    None => format!("is not a key; the nearest is {known_key}"),
                }
            }
            _ => {
                "is not one of the engine's keys for state and checkpoints; other settings belong in the job"
                    .into()
            }
        }
    }
}
