//! Names a Flink partition, which is the subtasks that share a slot. No I/O.
//!
//! Flink has no directory for a partition, so the name is a virtual one: `<job directory>/slots/<subtasks>`.
//! `<subtasks>` is `3` for subtask 3 of every operator. Otherwise it lists each subtask index with the prefixes of
//! its operator ids, as in `3.ab12cd34.ef56ab78_5.0a1b2c3d`.

use std::collections::{BTreeMap, BTreeSet};

const SLOTS_DIRECTORY: &str = "/slots/";
/// Two operators with the same prefix only make a follower cache more than it needs.
const OPERATOR_PREFIX_LENGTH: usize = 8;

/// For each subtask index, the prefixes of the operator ids. An empty set stands for every operator.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SubtaskSet(BTreeMap<u32, BTreeSet<String>>);

impl SubtaskSet {
    /// Returns subtask `index` of every operator.
    pub fn from_index(index: u32) -> Self {
        Self([(index, BTreeSet::new())].into())
    }

    /// `operator` is an operator id in hexadecimal.
    pub fn insert(&mut self, operator: &str, index: u32) {
        self.0.entry(index).or_default().insert(get_prefix(operator).to_owned());
    }

    pub fn contains(&self, operator: &str, index: u32) -> bool {
        self.0
            .get(&index)
            .is_some_and(|prefixes| prefixes.is_empty() || prefixes.contains(get_prefix(operator)))
    }

    pub fn iter_indexes(&self) -> impl Iterator<Item = u32> {
        self.0.keys().copied()
    }

    pub fn format_directory(&self, job_directory: &str) -> String {
        let format_subtask = |(index, prefixes): (&u32, &BTreeSet<String>)| {
            prefixes.iter().fold(index.to_string(), |text, prefix| format!("{text}.{prefix}"))
        };
        let subtasks: Vec<_> = self.0.iter().map(format_subtask).collect();
        format!("{job_directory}{SLOTS_DIRECTORY}{}", subtasks.join("_"))
    }

    /// Returns the job directory and the subtasks, or `None` if `directory` does not name a Flink partition.
    pub fn parse_directory(directory: &str) -> Option<(&str, Self)> {
        let (job_directory, name) = directory.rsplit_once(SLOTS_DIRECTORY)?;
        let parse_subtask = |text: &str| {
            let mut words = text.split('.');
            Some((words.next()?.parse().ok()?, words.map(str::to_owned).collect()))
        };
        Some((job_directory, Self(name.split('_').map(parse_subtask).collect::<Option<_>>()?)))
    }
}

fn get_prefix(operator: &str) -> &str {
    operator.get(..OPERATOR_PREFIX_LENGTH).unwrap_or(operator)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn bare_index_matches_every_operator() {
        let (job_directory, subtasks) = SubtaskSet::parse_directory("s3://b/slots/1f/slots/3").unwrap();
        assert_eq!((job_directory, &subtasks), ("s3://b/slots/1f", &SubtaskSet::from_index(3)));
        assert!(subtasks.contains("ab", 3) && !subtasks.contains("ab", 4));
        assert_eq!(SubtaskSet::parse_directory("s3://b/slots/state/0/3"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(17), ..ProptestConfig::default() })]

        #[test]
        fn parsed_name_contains_exactly_the_inserted_subtasks(
            members in prop::collection::vec(("[0-9a-f]{32}", 0..4u32), 1..8),
        ) {
            let mut subtasks = SubtaskSet::default();
            members.iter().for_each(|(operator, index)| subtasks.insert(operator, *index));
            let directory = subtasks.format_directory("s3://b/1f");
            let (_, parsed) = SubtaskSet::parse_directory(&directory).unwrap();
            for (operator, _) in &members {
                for index in 0..4 {
                    prop_assert_eq!(parsed.contains(operator, index), members.contains(&(operator.clone(), index)));
                }
            }
        }
    }
}
