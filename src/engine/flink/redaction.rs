//! Removes credentials from the error messages of Flink and its hook.

use crate::{api::truncate_message, store::strip_credentials};

/// Returns the first line of a Java error message, without the user information and queries of its URIs.
pub fn redact_error(message: &str) -> String {
    let words = message.lines().next().unwrap_or_default().split(' ');
    let words = words.map(|word| strip_credentials(word).split('?').next().unwrap_or_default());
    truncate_message(&words.collect::<Vec<_>>().join(" "))
}
