//! Feeds mutations of real inputs to every parser. No parser may panic, hang or exceed `MAX_MEMORY_BYTES`.
//!
//! `FUZZ_CASES` sets the number of cases, and `FUZZ_SEED` sets the first seed.
#![cfg(test)]

use std::{
    env, fs,
    io::{Cursor, Write},
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use fastrand::Rng;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::Value;
use statestore::{
    api::{ByteSize, EngineKind, StateStoreProfile, validation, yaml},
    archive::{Archive, SnapshotOptions, SnapshotSelector},
    engine::{CheckpointLocator, CheckpointOrder, flink::metadata, preview_pods, validate_profile},
    mutation::{self, Platform},
    store::{Location, Stores},
};

const MAX_MEMORY_BYTES: u64 = 1 << 30;
const CASE_TIMEOUT: Duration = Duration::from_secs(20);
const TOKENS: [&[u8]; 16] = [
    b"\xff\xff\xff\xff",
    b"\x7f\xff\xff\xff",
    b"\0",
    b"../",
    b"//",
    b"-",
    b"99999999999999999999",
    b"9223372036854775807",
    b"1e308",
    b"[]",
    b"{}",
    b" null",
    b"&a *a",
    b"\r\n",
    b"$(",
    "\u{e9}\u{1f980}".as_bytes(),
];

fn read_env_number(variable: &str, default: u64) -> u64 {
    env::var(variable).map_or(default, |text| text.parse().unwrap())
}

fn mutate_bytes(rng: &mut Rng, input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for _ in 0..rng.usize(1..4) {
        let start = rng.usize(..=bytes.len());
        let end = bytes.len().min(start + rng.usize(..16));
        let token = TOKENS[rng.usize(..TOKENS.len())];
        let (range, replacement) = match rng.u8(..6) {
            0 => (start..end, Vec::new()),
            1 => (start..start, bytes[start..end].repeat(rng.usize(1..300))),
            2 => (start..bytes.len().min(start + token.len()), token.to_vec()),
            3 => (start..end, token.to_vec()),
            4 => (start..start, token.to_vec()),
            _ => (start..bytes.len().min(start + 1), vec![rng.u8(..)]),
        };
        bytes.splice(range, replacement);
    }
    bytes
}

/// Replaces one node of `value`, so that the document still parses and reaches the code after the parser.
fn mutate_tree(rng: &mut Rng, value: &mut Value) {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    if let Some(child) = rng.choice(children).filter(|_| rng.u8(..8) > 0) {
        return mutate_tree(rng, child);
    }
    let replacements =
        serde_json::json!([null, -1, 0, i32::MAX, u64::MAX, 1e300, true, "", "7Ei", [], [1], {}, {"a": 1}]);
    *value = match value.as_str().filter(|_| rng.bool()) {
        Some(text) => String::from_utf8_lossy(&mutate_bytes(rng, text.as_bytes())).into(),
        None => rng.choice(replacements.as_array().unwrap()).unwrap().clone(),
    };
}

/// Runs `case` once per seed. `case` returns whether its input was accepted. The number of cases is divided
/// by `cost`, which is larger for a slow target.
fn run_fuzz_cases(cost: u64, mut case: impl FnMut(&mut Rng) -> bool + Send + 'static) {
    setrlimit(Resource::Data, Rlimit { current: Some(MAX_MEMORY_BYTES), maximum: Some(MAX_MEMORY_BYTES) })
        .unwrap();
    let (first_seed, case_count) =
        (read_env_number("FUZZ_SEED", 0), read_env_number("FUZZ_CASES", 2000) / cost);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        for seed in first_seed..first_seed + case_count {
            sender.send(catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed)))).ok()).ok();
        }
    });
    let accepted =
        (first_seed..first_seed + case_count).filter(|seed| match receiver.recv_timeout(CASE_TIMEOUT) {
            Ok(Some(accepted)) => accepted,
            Err(RecvTimeoutError::Timeout) => panic!("FUZZ_SEED={seed} hangs"),
            _ => panic!("FUZZ_SEED={seed} panics"),
        });
    let accepted = accepted.count() as u64;
    assert!(
        0 < accepted && accepted < case_count,
        "{accepted} of {case_count} inputs were accepted, expected both accepted and rejected inputs"
    );
}

fn list_files(directory: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    entries.sort();
    entries.into_iter().flat_map(|path| if path.is_dir() { list_files(&path) } else { vec![path] }).collect()
}

fn read_files(directory: &str, suffix: &str) -> Vec<Vec<u8>> {
    let paths =
        list_files(directory.as_ref()).into_iter().filter(|path| path.to_str().unwrap().ends_with(suffix));
    paths.map(|path| fs::read(path).unwrap()).collect()
}

#[test]
fn flink_metadata_parser_handles_mutated_input() {
    let inputs = read_files("tests/fixtures/flink", "_metadata");
    run_fuzz_cases(1, move |rng| {
        let input = rng.choice(&inputs).unwrap();
        metadata::parse(&mutate_bytes(rng, input), "s3://state/job/chk-1").is_ok()
    });
}

#[test]
fn location_and_size_parsers_handle_mutated_input() {
    let inputs =
        ["s3a://b/o/1f", "abfss://c@a.dfs.core.windows.net/x", "file:///a/b%20c", "hdfs://h:8020/a", "1.5Gi"];
    run_fuzz_cases(1, move |rng| {
        let input = rng.choice(inputs).unwrap();
        let text = String::from_utf8_lossy(&mutate_bytes(rng, input.as_bytes())).into_owned();
        let root: Location = "s3a://b/o".parse().unwrap();
        assert!(
            root.get_relative_path(&text).is_none_or(|path| path.split('/').all(|name| name != "..")),
            "{text}"
        );
        text.parse::<Location>().is_ok() | text.parse::<ByteSize>().map(ByteSize::format_rounded).is_ok()
    });
}

#[test]
fn yaml_parser_handles_mutated_input() {
    let inputs = read_files("examples", ".yaml");
    run_fuzz_cases(2, move |rng| {
        let input = rng.choice(&inputs).unwrap();
        yaml::parse_documents(&String::from_utf8_lossy(&mutate_bytes(rng, input))).is_ok()
    });
}

#[test]
fn validation_and_pod_mutation_handle_mutated_manifests() {
    let texts = read_files("examples", ".yaml").into_iter().map(|bytes| String::from_utf8(bytes).unwrap());
    let manifests: Vec<_> = texts.flat_map(|text| yaml::parse_documents(&text).unwrap()).collect();
    let profiles: Vec<_> =
        manifests.iter().filter(|manifest| manifest["kind"] == "StateStoreProfile").cloned().collect();
    let jobs: Vec<_> =
        manifests.into_iter().filter(|manifest| !preview_pods(manifest).unwrap().is_empty()).collect();
    run_fuzz_cases(10, move |rng| {
        let [mut profile, mut job] = [&profiles, &jobs].map(|inputs| rng.choice(inputs).unwrap().clone());
        let target = if rng.u8(..4) == 0 { &mut profile["spec"] } else { &mut job };
        mutate_tree(rng, target);
        let is_valid =
            validation::validate_manifest(&mut profile).is_empty() & validate_profile(&profile).is_empty();
        let Some(profile) = serde_json::from_value::<StateStoreProfile>(profile).ok().filter(|_| is_valid)
        else {
            return false;
        };
        let pods = preview_pods(&job).unwrap_or_default();
        pods.iter()
            .filter(|preview| {
                mutation::mutate_pod_unconstrained(
                    &profile,
                    &preview.pod,
                    preview.config.as_ref(),
                    &Platform::default(),
                )
                .is_ok()
            })
            .count()
            > 0
    });
}

/// For a zip file, usually mutates the entry `metadata`, because the checksum rejects mutated raw bytes.
fn mutate_file(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    if let Some(mut zip) = zip::ZipArchive::new(Cursor::new(bytes)).ok().filter(|_| rng.u8(..4) > 0) {
        let entry = std::io::read_to_string(zip.by_name("metadata").unwrap()).unwrap();
        let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
        writer.start_file("metadata", zip::write::SimpleFileOptions::default()).unwrap();
        writer.write_all(&mutate_bytes(rng, entry.as_bytes())).unwrap();
        return writer.finish().unwrap().into_inner();
    }
    mutate_bytes(rng, bytes)
}

#[test]
fn spark_reader_and_restore_handle_mutated_files() {
    let temporary_directory = tempfile::tempdir().unwrap();
    let root = temporary_directory.path().canonicalize().unwrap();
    let queries = fs::File::open("tests/fixtures/spark/4.3.0.zip").unwrap();
    zip::ZipArchive::new(queries).unwrap().extract(root.join("live")).unwrap();
    let to_location = |path: &Path| -> Location { path.to_str().unwrap().parse().unwrap() };
    let (runtime, stores) = (tokio::runtime::Runtime::new().unwrap(), Stores::default());
    let mut input_paths = list_files(&root.join("live"));
    input_paths.retain(|path| {
        path.ends_with("commits/5")
            || ["zip", "changelog"].iter().any(|extension| path.extension() == Some(extension.as_ref()))
    });
    let query =
        input_paths.iter().find(|path| path.ends_with("commits/5")).unwrap().ancestors().nth(2).unwrap();
    let archive = Archive::new(&stores, to_location(&root.join("archive"))).unwrap();
    let options = SnapshotOptions { id: "a".into(), name: None, nodes: 1, with_idle: false };
    runtime.block_on(archive.take_snapshot(&options, EngineKind::Spark, &[to_location(query)])).unwrap();
    let manifest = root.join("archive/snapshots/a/manifest.json");

    run_fuzz_cases(10, move |rng| {
        let path = if rng.u8(..4) == 0 { &manifest } else { rng.choice(&input_paths).unwrap() };
        let original = fs::read(path).unwrap();
        fs::write(path, mutate_file(rng, &original)).unwrap();
        let is_accepted = runtime.block_on(async {
            if *path != manifest {
                let query = path
                    .ancestors()
                    .find(|directory| directory.parent() == Some(&root.join("live")))
                    .unwrap();
                return CheckpointLocator::new(to_location(query), CheckpointOrder::HighestNumber)
                    .find_newest(&stores, None)
                    .await
                    .is_ok();
            }
            let (archive, target) = (
                Archive::new(&stores, to_location(&root.join("archive"))).unwrap(),
                to_location(&root.join("new")),
            );
            archive
                .restore_snapshot(&SnapshotSelector { name: None, before: None }, Some(&target))
                .await
                .is_ok()
        });
        fs::write(path, original).unwrap();
        fs::remove_dir_all(root.join("new")).ok();
        assert_eq!(fs::read_dir(&root).unwrap().count(), 2, "a restore wrote outside its target directory");
        is_accepted
    });
}
