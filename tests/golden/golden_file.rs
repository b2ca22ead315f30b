//! Compares generated lines with a file in `tests/fixtures/golden`.

use std::{env, fs};

use similar::TextDiff;

/// Fails with a diff unless the file `name` consists of `lines`. `UPDATE_GOLDEN=1` rewrites the file first.
pub fn assert_matches_golden_file(name: &str, lines: impl IntoIterator<Item = String>) {
    let path = format!("tests/fixtures/golden/{name}");
    let actual: String = lines.into_iter().map(|line| line + "\n").collect();
    if env::var_os("UPDATE_GOLDEN").is_some() {
        fs::write(&path, &actual).unwrap();
    }
    let expected = fs::read_to_string(&path).unwrap();
    assert!(
        actual == expected,
        "{path} differs. A removed line breaks users; accept added lines with UPDATE_GOLDEN=1.\n{}",
        TextDiff::from_lines(&expected, &actual).unified_diff().context_radius(0)
    );
}
