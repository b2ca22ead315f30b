//! Sizes in bytes, and their Kubernetes quantity format.

use std::{borrow::Cow, fmt, str::FromStr};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::core::Rule;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const BINARY_UNITS: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL_UNITS: [&str; 6] = ["k", "M", "G", "T", "P", "E"];

/// A number of bytes, written as a Kubernetes quantity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

impl ByteSize {
    pub const fn mebibytes(count: u64) -> Self {
        Self(count << 20)
    }

    pub fn scale(self, ratio: f64) -> Self {
        Self((self.0 as f64 * ratio) as u64)
    }

    /// Formats the size with three significant digits, for display and for status fields that must not change with
    /// every byte.
    pub fn format_rounded(self) -> String {
        let Some(power) = (1..=6).rev().find(|power| self.0 >> (10 * power) > 0) else {
            return self.0.to_string();
        };
        let amount = self.0 as f64 / (1u64 << (10 * power)) as f64;
        let decimals = usize::from(amount < 100.0) + usize::from(amount < 10.0);
        format!("{amount:.decimals$}{}", BINARY_UNITS[power - 1])
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a size such as 512Mi, 2Gi or 2G")]
pub struct InvalidSizeError(String);

/// Parses a Kubernetes quantity. Returns `None` if `text` is invalid or negative.
pub fn parse_quantity(text: &str) -> Option<f64> {
    let split_unit = |units: [&str; 6], base: f64| {
        (1..).zip(units).find_map(|(power, unit)| Some((text.strip_suffix(unit)?, base.powi(power))))
    };
    let (number, scale) = split_unit(BINARY_UNITS, 1024.0)
        .or_else(|| split_unit(DECIMAL_UNITS, 1000.0))
        // The API server stores a request of 1.1Gi as 1181116006400m.
        .or_else(|| Some((text.strip_suffix('m')?, 0.001)))
        .unwrap_or((text, 1.0));
    number
        .parse::<f64>()
        .ok()
        .filter(|amount| amount.is_finite() && *amount >= 0.0)
        .map(|amount| amount * scale)
}

impl FromStr for ByteSize {
    type Err = InvalidSizeError;

    fn from_str(text: &str) -> Result<Self, InvalidSizeError> {
        parse_quantity(text)
            .map(|bytes| Self(bytes.round() as u64))
            .ok_or_else(|| InvalidSizeError(text.to_owned()))
    }
}

/// Formats the exact size in the largest binary unit that divides it.
impl fmt::Display for ByteSize {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (self.0.trailing_zeros() / 10) as usize {
            power if power == 0 || self.0 == 0 => write!(formatter, "{}", self.0),
            power => write!(formatter, "{}{}", self.0 >> (10 * power), BINARY_UNITS[power - 1]),
        }
    }
}

impl Serialize for ByteSize {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Quantity::deserialize(deserializer)?.0.parse().map_err(de::Error::custom)
    }
}

const PATTERN: &str = "^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$";

/// Returns the rule that `field` is at least `min_size`. The rule compares only values that match `PATTERN`,
/// because scaling a value such as 1e999 would overflow.
pub(super) fn build_min_rule(field: &str, min_size: &str) -> Rule {
    let size = format!("string(self.{field})");
    Rule::new(format!("!has(self.{field}) || !{size}.matches('{PATTERN}') || !quantity({size}).isLessThan(quantity('{min_size}'))"))
        .message(&*format!("must be at least {min_size}; a number without a unit counts bytes"))
        .field_path(format!(".{field}"))
}

/// Returns the rule that `field` is at most `max_size`.
pub(super) fn build_max_rule(field: &str, max_size: ByteSize) -> Rule {
    let size = format!("string(self.{field})");
    Rule::new(format!("!has(self.{field}) || !{size}.matches('{PATTERN}') || !quantity({size}).isGreaterThan(quantity('{max_size}'))"))
        .message(&*format!("must be at most {max_size}"))
        .field_path(format!(".{field}"))
}

impl JsonSchema for ByteSize {
    fn schema_name() -> Cow<'static, str> {
        "ByteSize".into()
    }

    fn inline_schema() -> bool {
        true
    }

    // The rule accepts only values that `from_str` can parse, so that the operator can deserialize every stored
    // profile.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "maxLength": 24,
            "x-kubernetes-validations": [{
                "rule": format!("string(self).matches('{PATTERN}')"),
                "message": "must be a size such as 512Mi, 2Gi or 2G (the units are case-sensitive, and have no B)",
            }],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_parsed_as_in_kubernetes() {
        for (text, bytes) in [
            ("2Gi", 2 << 30),
            ("2G", 2_000_000_000),
            ("1.5Ki", 1536),
            ("129e6", 129_000_000),
            ("2000m", 2),
            ("0", 0),
        ] {
            assert_eq!(text.parse::<ByteSize>().unwrap(), ByteSize(bytes), "{text}");
        }
        for text in ["", "Gi", "2GB", "2gi", "-1", "NaN", "inf", "2 Gi"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_formatted_exactly_or_with_three_digits() {
        assert_eq!(ByteSize(1728 << 20).to_string(), "1728Mi");
        assert_eq!(ByteSize(1025).to_string(), "1025");
        assert_eq!(ByteSize(0).to_string(), "0");
        assert_eq!(ByteSize(1728 << 20).format_rounded(), "1.69Gi");
        assert_eq!(ByteSize(999).format_rounded(), "999");
    }
}
