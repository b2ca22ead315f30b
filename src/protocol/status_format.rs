//! Formats reported values for a status or an event.

const MAX_LISTED_NAMES: usize = 3;

/// Returns `100 * part / whole`, rounded down and capped at 100. Returns 100 if `whole` is 0.
pub fn compute_percent(part: u64, whole: u64) -> i32 {
    (u128::from(part.min(whole)) * 100).checked_div(whole.into()).map_or(100, |percent| percent as i32)
}

/// Joins `names` with commas. A long list is abbreviated, as in `a, b, c and 4 more`.
pub fn format_name_list(names: &[String]) -> String {
    match names.split_at_checked(MAX_LISTED_NAMES) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
