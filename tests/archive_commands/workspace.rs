//! A temporary working directory for the commands.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
};

use serde_json::Value;

pub const SAVEPOINT: &str = "savepoint-7ec6a5-7f8bfe070061";

/// Returns the files of a native savepoint by name. All but `_metadata` are filled with zeros.
pub fn build_savepoint() -> Vec<(String, Vec<u8>)> {
    let fixture = Path::new("tests/fixtures/flink/2.3.0-native-savepoint");
    let mut files = vec![("_metadata".to_owned(), fs::read(fixture.join("_metadata")).unwrap())];
    for line in fs::read_to_string(fixture.join("files")).unwrap().lines() {
        let (size, path) = line.split_once(' ').unwrap();
        files.push((path.rsplit('/').next().unwrap().to_owned(), vec![0; size.parse().unwrap()]));
    }
    files
}

pub struct Workspace {
    root: tempfile::TempDir,
    pub environment: Vec<(&'static str, String)>,
}

impl Workspace {
    /// `live/` holds checkpoints of Spark queries that have committed batch 5.
    pub fn new() -> Self {
        let workspace = Self { root: tempfile::tempdir().unwrap(), environment: Vec::new() };
        workspace.extract_fixture("spark/4.3.0.zip", "live");
        workspace
    }

    pub fn extract_fixture(&self, fixture: &str, directory: &str) {
        let file = fs::File::open(format!("tests/fixtures/{fixture}")).unwrap();
        zip::ZipArchive::new(file).unwrap().extract(self.resolve_path(directory)).unwrap();
    }

    pub fn resolve_path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(path)
    }

    pub fn write_file(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.resolve_path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Makes every file below `directory` older than any timeout.
    pub fn backdate_files(&self, directory: &str) {
        for path in self.read_files(directory).keys() {
            let file = fs::File::open(self.resolve_path(directory).join(path)).unwrap();
            file.set_modified(std::time::UNIX_EPOCH).unwrap();
        }
    }

    /// Returns the content of every file below `directory`, by relative path.
    pub fn read_files(&self, directory: &str) -> BTreeMap<String, Vec<u8>> {
        let root = self.resolve_path(directory);
        let (mut files, mut pending) = (BTreeMap::new(), vec![root.clone()]);
        while let Some(path) = pending.pop() {
            if let Ok(entries) = fs::read_dir(&path) {
                pending.extend(entries.map(|entry| entry.unwrap().path()));
            } else if let Ok(bytes) = fs::read(&path) {
                files.insert(path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned(), bytes);
            }
        }
        files
    }

    /// `arguments` follow `statestore archive`, separated by spaces.
    pub fn build_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_statestore"));
        command.args(["archive", "--output=json"]).args(arguments.split(' ')).current_dir(self.root.path());
        command.env_clear().envs(self.environment.clone()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run_unchecked(&self, arguments: &str) -> Output {
        self.build_command(arguments).output().unwrap()
    }

    pub fn run_command(&self, arguments: &str) -> Value {
        let output = self.run_unchecked(arguments);
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Asserts that the command fails with `expected_message` and exit code 3, which stops a Job's retries.
    pub fn assert_rejected(&self, arguments: &str, expected_message: &str) {
        let output = self.run_unchecked(arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(3) && message.contains(expected_message),
            "{arguments}: {output:?}"
        );
    }

    pub fn list_ids(&self, archive: &str) -> Vec<String> {
        let listing = self.run_command(&format!("list {archive}"));
        let snapshots = listing["snapshots"].as_array().unwrap().iter();
        snapshots.map(|snapshot| snapshot["id"].as_str().unwrap().to_owned()).collect()
    }
}
