//! The notations for settings, versions, sizes and ids that the engines share.

/// A configuration key of an engine, and its value.
pub type Setting = (String, String);
/// The major and minor version numbers.
pub type Version = (u32, u32);

/// Parses the first two numbers of a version such as `2.3.1` or `4.0-preview`.
pub fn parse_version(text: &str) -> Option<Version> {
    let mut numbers = text.split(['.', '-']).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Parses a size such as `1728m` or `2 gb` into bytes. In the JVM and in both engines, every unit is binary.
pub fn parse_memory_size(text: &str) -> Option<u64> {
    let (number, unit) = split_unit(text);
    let power = "bkmgt".find(unit.trim().chars().next().unwrap_or('b').to_ascii_lowercase())?;
    number.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

/// Splits `text` after its leading digits.
pub fn split_unit(text: &str) -> (&str, &str) {
    text.split_at(text.find(|character: char| !character.is_ascii_digit()).unwrap_or(text.len()))
}

/// The length of a UUID in its hyphenated form.
pub const UUID_LENGTH: usize = 36;

/// Returns whether `text` is a UUID in its hyphenated form, as the engines use in file names.
pub fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}
