//! Tests the `_metadata` parser on files that Flink releases wrote (see fixtures/flink/generate).
#![cfg(test)]

use std::{collections::BTreeMap, fs};

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use statestore::engine::{
    Extent, FileKind,
    flink::metadata::{MetadataError, SubtaskFilter, parse, parse_chunks},
};

struct Fixture {
    name: String,
    metadata: Vec<u8>,
    directory: String,
    /// The size of each file that Flink left on disk, by URI.
    file_sizes: BTreeMap<String, u64>,
}

fn load_fixtures() -> Vec<Fixture> {
    let directories = fs::read_dir("tests/fixtures/flink").unwrap().map(|entry| entry.unwrap().path());
    let load_fixture = |directory: std::path::PathBuf| {
        let read_text = |name| fs::read_to_string(directory.join(name)).unwrap();
        let parse_file_line = |line: &str| {
            line.split_once(' ').map(|(size, path)| (format!("file:{path}"), size.parse().unwrap()))
        };
        Fixture {
            name: directory.file_name().unwrap().to_str().unwrap().to_owned(),
            metadata: fs::read(directory.join("_metadata")).unwrap(),
            directory: format!("file:{}", read_text("folder").trim()),
            file_sizes: read_text("files").lines().filter_map(parse_file_line).collect(),
        }
    };
    let mut fixtures: Vec<_> = directories.filter(|path| path.is_dir()).map(load_fixture).collect();
    fixtures.sort_by(|left, right| left.name.cmp(&right.name));
    fixtures
}

#[test]
fn parser_finds_the_files_that_flink_wrote() {
    let mut versions = Vec::new();
    for Fixture { name, metadata, directory, file_sizes } in load_fixtures() {
        let mut restore_set = parse(&metadata, &directory).unwrap_or_else(|error| panic!("{name}: {error}"));
        // tests/claimed_savepoint.rs locates these files.
        assert_eq!(!restore_set.claimed_file_names.is_empty(), name.ends_with("claimed-savepoint"), "{name}");
        let is_claimed =
            |uri: &str| restore_set.claimed_file_names.iter().any(|file_name| uri.ends_with(file_name));
        restore_set.files.retain(|file| !is_claimed(&file.uri));
        versions.push(restore_set.format_version);
        for file in &restore_set.files {
            let size =
                *file_sizes.get(&file.uri).unwrap_or_else(|| panic!("{name}: {} does not exist", file.uri));
            match file.extent {
                Extent::Whole(recorded_size) => assert_eq!(recorded_size, size, "{name}: {}", file.uri),
                extent => assert!(extent.range().end <= size, "{name}: {}", file.uri),
            }
        }
        // These fixtures also contain files that a checkpoint does not reference yet, or no longer
        // references.
        if !["changelog", "file-merging", "claimed-savepoint"].iter().any(|kind| name.ends_with(kind)) {
            let parsed_sizes: BTreeMap<_, _> =
                restore_set.files.iter().map(|file| (file.uri.clone(), file.extent.size())).collect();
            assert_eq!((restore_set.files.len(), parsed_sizes), (file_sizes.len(), file_sizes), "{name}");
        }
    }
    versions.dedup();
    assert_eq!(versions, [3, 4, 5, 6]);
}

#[test]
fn file_kinds_match_the_checkpoint_type() {
    for Fixture { name, metadata, directory, .. } in load_fixtures() {
        let files = parse(&metadata, &directory).unwrap().files;
        let has_file_kind = |kind| files.iter().any(|file| file.kind == kind);
        let is_fixture_type = |suffixes: &[&str]| suffixes.iter().any(|suffix| name.ends_with(suffix));
        assert_eq!(
            has_file_kind(FileKind::Sst),
            !is_fixture_type(&["hashmap", "canonical-savepoint"]),
            "{name}"
        );
        assert_eq!(
            has_file_kind(FileKind::InFlightData),
            is_fixture_type(&["unaligned", "file-merging"]),
            "{name}"
        );
        assert_eq!(has_file_kind(FileKind::Changelog), is_fixture_type(&["changelog"]), "{name}");
        assert!(has_file_kind(FileKind::OperatorState), "{name}");
        let has_segments = files.iter().any(|file| matches!(file.extent, Extent::Segment { .. }));
        assert_eq!(has_segments, is_fixture_type(&["file-merging"]), "{name}");
    }
}

#[test]
fn truncation_at_any_offset_is_reported() {
    for Fixture { name, metadata, directory, .. } in load_fixtures() {
        for length in 0..metadata.len() {
            let result = parse(&metadata[..length], &directory);
            assert!(matches!(result, Err(MetadataError::Truncated(_))), "{name} cut at {length}: {result:?}");
        }
    }
}

#[test]
fn streamed_partition_has_exactly_its_subtasks_files_for_any_chunk_size() {
    let fixtures = load_fixtures();
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(17), ..ProptestConfig::default() };
    proptest!(config, |(fixture_index: Index, chunk_size in 1..200usize, subtask in 0..3u32)| {
        let Fixture { metadata, directory, .. } = fixture_index.get(&fixtures);
        let filter = SubtaskFilter::new("job", &[format!("job/slots/{subtask}")].into(), &[].into());
        let chunks = metadata.chunks(chunk_size).map(bytes::Bytes::copy_from_slice);
        let mut streamed = parse_chunks(chunks, directory, Some(&filter)).unwrap().files;
        streamed.retain(|file| file.kind.is_rocksdb());
        let mut expected = parse(metadata, directory).unwrap().files;
        expected.retain(|file| file.kind.is_rocksdb() && file.subtask == subtask);
        prop_assert_eq!(streamed, expected);
    });
}

#[test]
fn wrong_magic_number_and_unknown_version_are_reported() {
    assert_eq!(parse(b"PK\x03\x04 and so on", ""), Err(MetadataError::NotMetadata));
    assert_eq!(parse(b"\x49\x60\x67\x2d\0\0\0\x07", ""), Err(MetadataError::UnknownVersion(7)));
}

#[test]
fn excessive_nesting_is_rejected() {
    let header = [&b"\x49\x60\x67\x2d\0\0\0\x03"[..], &[0; 12], &[0, 0, 0, 1], &[0; 24]].concat();
    let wrappers = [3, 0, 0, 0, 0, 0, 0, 0, 0].repeat(100_000);
    assert!(parse(&[header, wrappers].concat(), "").unwrap_err().to_string().contains("nested"));
}

#[test]
fn corrupt_metadata_never_panics_or_inflates_the_file_count() {
    let fixtures = load_fixtures();
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 5000, ..ProptestConfig::default() };
    let byte = prop_oneof![Just(0x7f), Just(0xff), 0..18u8, any::<u8>()];
    proptest!(config, |(fixture_index: Index, corruptions in prop::collection::vec((any::<Index>(), byte), 1..5))| {
        let mut metadata = fixture_index.get(&fixtures).metadata.clone();
        for (offset, byte) in corruptions {
            *offset.get_mut(&mut metadata) = byte;
        }
        if let Ok(restore_set) = parse(&metadata, "file:/x") {
            prop_assert!(restore_set.files.len() < metadata.len() / 10);
        }
    });
}
