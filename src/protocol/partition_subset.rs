//! A subset of a follower's assigned partitions, in a form that keeps `status.json` small.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// One hexadecimal digit for every four partitions of the assignment, in sorted order. The lowest bit of a digit
/// stands for the first of its partitions. Trailing zeros are omitted.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(transparent)]
pub struct PartitionSubset(String);

impl PartitionSubset {
    pub fn from_predicate(assignment: &BTreeSet<String>, is_member: impl Fn(&str) -> bool) -> Self {
        let bits: Vec<_> = assignment.iter().map(|directory| u32::from(is_member(directory))).collect();
        let to_digit =
            |bits: &[u32]| char::from_digit(bits.iter().rfold(0, |digit, bit| 2 * digit + bit), 16);
        let digits: String = bits.chunks(4).filter_map(to_digit).collect();
        Self(digits.trim_end_matches('0').to_owned())
    }

    /// `assignment` must be the set that this subset was built from.
    pub fn iter_members<'a>(&self, assignment: &'a BTreeSet<String>) -> impl Iterator<Item = &'a str> {
        let digits = self.0.chars().map(|digit| digit.to_digit(16).unwrap_or(0));
        let bits = digits.flat_map(|digit| (0..4).map(move |bit| digit >> bit & 1 == 1));
        assignment
            .iter()
            .zip(bits)
            .filter(|(_, is_member)| *is_member)
            .map(|(directory, _)| directory.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_survive_encoding() {
        let assignment: BTreeSet<_> = "abcdef".chars().map(String::from).collect();
        let subset = PartitionSubset::from_predicate(&assignment, |name| "adf".contains(name));
        assert_eq!(serde_json::to_string(&subset).unwrap(), r#""92""#);
        assert_eq!(subset.iter_members(&assignment).collect::<Vec<_>>(), ["a", "d", "f"]);
        assert_eq!(PartitionSubset::default().iter_members(&assignment).count(), 0);
    }
}
