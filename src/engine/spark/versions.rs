//! Selects the files that Spark reads to load one version of a state store. No I/O.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Provider {
    RocksDb,
    HdfsBacked,
}

/// `<version>.<kind>`, or in checkpoint format 2, `<version>_<id>.<kind>`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VersionFile<'a> {
    pub name: &'a str,
    pub version: u64,
    /// Unique to each attempt at a version. Without an id, attempts overwrite each other's files.
    pub id: Option<&'a str>,
    pub provider: Provider,
    /// Whether the file holds a full version, as opposed to the changes since the previous version.
    pub is_snapshot: bool,
}

impl<'a> VersionFile<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (stem, kind) = name.split_once('.')?;
        let (provider, is_snapshot) = match kind {
            "zip" => (Provider::RocksDb, true),
            "changelog" => (Provider::RocksDb, false),
            "snapshot" => (Provider::HdfsBacked, true),
            "delta" => (Provider::HdfsBacked, false),
            _ => return None,
        };
        let (version, id) = stem.split_once('_').map_or((stem, None), |(version, id)| (version, Some(id)));
        Some(Self { name, version: version.parse().ok()?, id, provider, is_snapshot })
    }
}

/// Returns the newest version up to `target` that has a snapshot and only one attempt, or 0. A load needs no
/// older file.
fn find_unambiguous_base(files: &[VersionFile], target: u64, ambiguous_versions: &BTreeSet<u64>) -> u64 {
    let is_base = |file: &&VersionFile| file.is_snapshot && !ambiguous_versions.contains(&file.version);
    files
        .iter()
        .filter(is_base)
        .map(|file| file.version)
        .filter(|version| *version <= target)
        .max()
        .unwrap_or(0)
}

/// Returns the versions that a load of `target` may need and that have files from several attempts. Only the
/// commit log shows which attempt was committed.
pub fn find_ambiguous_versions<'a>(files: &[VersionFile<'a>], target: u64) -> BTreeSet<u64> {
    let mut first_ids = BTreeMap::new();
    let has_other_attempt =
        |file: &&VersionFile<'a>| *first_ids.entry(file.version).or_insert(file.id) != file.id;
    let mut ambiguous_versions: BTreeSet<_> =
        files.iter().filter(has_other_attempt).map(|file| file.version).collect();
    let base = find_unambiguous_base(files, target, &ambiguous_versions);
    ambiguous_versions.retain(|version| base < *version && *version <= target);
    ambiguous_versions
}

/// Returns the newest snapshot up to `target` and the changes after it. The error is the first version without
/// a file. `is_uncommitted` identifies the files of attempts that were not committed.
pub fn select_files_to_load<'a>(
    files: &[VersionFile<'a>],
    target: u64,
    is_uncommitted: impl Fn(&VersionFile) -> bool,
) -> Result<Vec<VersionFile<'a>>, u64> {
    let mut files: Vec<_> =
        files.iter().filter(|file| file.version <= target && !is_uncommitted(file)).copied().collect();
    let base = files.iter().filter(|file| file.is_snapshot).map(|file| file.version).max().unwrap_or(0);
    files.retain(|file| if file.is_snapshot { file.version == base } else { file.version > base });
    files.sort_by_key(|file| file.version);
    let present: BTreeSet<_> = files.iter().map(|file| file.version).collect();
    (base..target)
        .map(|previous| previous + 1)
        .find(|version| !present.contains(version))
        .map_or(Ok(files), Err)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn parse_files(names: &str) -> Vec<VersionFile<'_>> {
        names.split(' ').filter_map(VersionFile::parse).collect()
    }

    fn format_loaded_files(names: &str, target: u64) -> Result<String, u64> {
        let loaded = select_files_to_load(&parse_files(names), target, |file| file.id == Some("lost"))?;
        Ok(loaded.iter().map(|file| file.name).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn uncommitted_temporary_and_checksum_files_are_not_loaded() {
        let names =
            "9.zip 10.changelog 10.changelog.crc .11.zip.1f.TID3.tmp 11.changelog 12.zip 12.changelog";
        assert_eq!(format_loaded_files(names, 11).unwrap(), "9.zip 10.changelog 11.changelog");
    }

    #[test]
    fn snapshot_of_uncommitted_attempt_is_skipped() {
        let names = "1_a.changelog 1_lost.changelog 2_b.zip 3_c.changelog 3_lost.changelog 3_lost.zip";
        assert_eq!(find_ambiguous_versions(&parse_files(names), 3), [3].into());
        assert_eq!(format_loaded_files(names, 3).unwrap(), "2_b.zip 3_c.changelog");
    }

    #[test]
    fn first_missing_version_is_reported() {
        assert_eq!(format_loaded_files("1.changelog 3.changelog", 3), Err(2));
        assert_eq!(format_loaded_files("4.zip", u64::MAX), Err(5));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn reading_only_ambiguous_commits_selects_same_files_as_reading_all(
            history in prop::collection::vec(any::<[bool; 3]>(), 1..20),
            uncommitted in 0..2usize,
        ) {
            let mut names = Vec::new();
            for (&[snapshot, retried, lost_snapshot], version) in history.iter().zip(1..) {
                let written = [
                    (true, "ok.changelog"), (snapshot, "ok.zip"),
                    (retried, "lost.changelog"), (retried && lost_snapshot, "lost.zip"),
                ];
                names.extend(written.iter().filter(|entry| entry.0).map(|(_, name)| format!("{version}_{name}")));
            }
            let (names, target) = (names.join(" "), (history.len() - uncommitted) as u64);
            let (files, is_lost) = (parse_files(&names), |file: &VersionFile| file.id == Some("lost"));
            let ambiguous_versions = find_ambiguous_versions(&files, target);
            let loaded = select_files_to_load(&files, target, |file| ambiguous_versions.contains(&file.version) && is_lost(file));
            prop_assert_eq!(loaded, select_files_to_load(&files, target, is_lost));
        }
    }
}
