//! Tests the `statestore` binary on local files.
#![cfg(test)]

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread::sleep,
    time::Duration,
};

use serde_json::{Value, json};
use statestore::prefetch::cache::{Cache, CacheKey};
use tempfile::TempDir;

fn build_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_statestore"));
    command.args(arguments).env_clear();
    command
}

/// Runs the binary with `input` on stdin. Returns stdout on success and stderr on failure.
fn run_command(arguments: &[&str], input: &str) -> Result<String, String> {
    let mut child = build_command(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).ok();
    let output = child.wait_with_output().unwrap();
    let decode_utf8 = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(decode_utf8(output.stdout)) } else { Err(decode_utf8(output.stderr)) }
}

fn wait_until(description: &str, predicate: impl Fn() -> bool) {
    assert!(
        (0..1200).any(|_| predicate() || {
            sleep(Duration::from_millis(50));
            false
        }),
        "timed out waiting until {description}"
    );
}

/// A temporary directory with a job's checkpoints in `job/` and a cache in `cache/`.
struct JobFixture(TempDir);

impl JobFixture {
    fn new() -> Self {
        let job = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(job.resolve_path("job/shared")).unwrap();
        job
    }

    fn resolve_path(&self, name: &str) -> String {
        self.0.path().canonicalize().unwrap().join(name).to_str().unwrap().to_owned()
    }

    fn format_sst_uri(&self, sst: &str) -> String {
        format!("file:{}", self.resolve_path(&format!("job/shared/{sst}")))
    }

    fn get_cache_path(&self, sst: &str) -> PathBuf {
        Cache::new(Path::new(&self.resolve_path("cache")))
            .get_object_path(CacheKey::from_name(&self.format_sst_uri(sst)))
    }

    /// Writes checkpoint `id`: the `ssts`, given by name and size, and a version 3 `_metadata` with one
    /// incremental state handle that references them.
    fn write_checkpoint(&self, id: i64, ssts: &[(&str, usize)]) {
        let encode_text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
        let encode_count = |count: usize| (count as i32).to_be_bytes();
        let operator = [&encode_count(1)[..], &[0; 25], &encode_count(1), &[0; 12]].concat();
        let handle =
            [&[5][..], &[0; 8], &encode_text("backend"), &[0; 9], &encode_count(ssts.len())].concat();
        let mut metadata =
            [&b"\x49\x60\x67\x2d\0\0\0\x03"[..], &id.to_be_bytes(), &encode_count(0), &operator, &handle]
                .concat();
        for (sst, size) in ssts {
            fs::write(self.resolve_path(&format!("job/shared/{sst}")), generate_content(*size)).unwrap();
            metadata.extend(
                [
                    encode_text("000001.sst"),
                    vec![2],
                    (*size as i64).to_be_bytes().to_vec(),
                    encode_text(&self.format_sst_uri(sst)),
                ]
                .concat(),
            );
        }
        metadata.extend([0; 13]);
        fs::create_dir(self.resolve_path(&format!("job/chk-{id}"))).unwrap();
        fs::write(self.resolve_path("next"), metadata).unwrap();
        fs::rename(self.resolve_path("next"), self.resolve_path(&format!("job/chk-{id}/_metadata"))).unwrap();
    }

    fn start_follower(&self, extra_arguments: &[&str]) -> Follower {
        let arguments =
            ["prefetch", &self.resolve_path("job"), "--into", &self.resolve_path("cache"), "--follow"];
        Follower(
            build_command(&[&arguments, extra_arguments].concat()).stderr(Stdio::null()).spawn().unwrap(),
        )
    }

    fn read_status(&self) -> Option<Value> {
        serde_json::from_slice(&fs::read(self.resolve_path("cache/status.json")).ok()?).ok()
    }

    fn run_prefetch(&self, extra_arguments: &[&str]) -> Result<String, String> {
        run_command(
            &[
                &["prefetch", &self.resolve_path("job"), "--into", &self.resolve_path("cache")],
                extra_arguments,
            ]
            .concat(),
            "",
        )
    }
}

/// Returns `size` bytes with a period of 251, a prime, so that a part written at the wrong offset is
/// detected.
fn generate_content(size: usize) -> Vec<u8> {
    let mut bytes = (0..251).collect::<Vec<u8>>().repeat(size / 251 + 1);
    bytes.truncate(size);
    bytes
}

struct Follower(Child);

impl Drop for Follower {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
fn every_example_is_valid() {
    let files: Vec<_> = fs::read_dir("examples")
        .unwrap()
        .map(|entry| entry.unwrap().path().display().to_string())
        .filter(|path| path.ends_with(".yaml"))
        .collect();
    let arguments: Vec<_> = ["validate"].into_iter().chain(files.iter().map(String::as_str)).collect();
    assert_eq!(run_command(&arguments, "").unwrap(), "6 objects are valid\n");
}

#[test]
fn validate_names_the_file_the_object_and_the_field() {
    let profile = fs::read_to_string("examples/profile.yaml").unwrap();
    let two_documents = format!("{profile}---\n{profile}  memory: {{rocksdb: 2GB}}\n");
    let errors = run_command(&["validate", "-", "missing.yaml"], &two_documents).unwrap_err();
    let errors: Vec<_> = errors.lines().collect();
    assert!(
        errors[0].starts_with("standard input (object 2): spec.memory.rocksdb: must be a size such as"),
        "{errors:?}"
    );
    assert!(errors[1].starts_with("missing.yaml: No such file") && errors.len() == 2, "{errors:?}");
}

#[test]
fn render_is_idempotent_on_its_own_output() {
    let render = |pod: &str, input: &str, format: &str| {
        run_command(&["render", "--profile", "examples/profile.yaml", "--pod", pod, "-o", format], input)
            .unwrap()
    };
    let rendered = render("examples/taskmanager-pod.yaml", "", "yaml");
    assert!(rendered.contains("driver: statestore.dev"));
    assert_eq!(render("-", &render("-", &rendered, "json"), "yaml"), rendered);
}

#[test]
fn render_names_the_field_that_makes_a_pod_invalid() {
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": {"securityContext": {"runAsUser": "9999"}}});
    let error = run_command(&["render", "--profile=examples/profile.yaml", "--pod=-"], &pod.to_string());
    assert!(error.unwrap_err().contains("spec.securityContext.runAsUser: invalid type"));
}

#[test]
fn inspect_finds_the_newest_complete_checkpoint_from_any_of_its_locations() {
    let job = JobFixture::new();
    job.write_checkpoint(9, &[("old", 5)]);
    job.write_checkpoint(10, &[("b", 7), ("a", 6), ("a", 6)]);
    fs::create_dir(job.resolve_path("job/chk-11")).unwrap();
    fs::copy(job.resolve_path("job/chk-10/_metadata"), job.resolve_path("saved")).unwrap();
    let url = format!("file://{}/", job.resolve_path("job"));
    for location in [
        job.resolve_path("job"),
        url,
        job.resolve_path("job/chk-10/"),
        job.resolve_path("job/chk-10/_metadata"),
        job.resolve_path("saved"),
    ] {
        let listing: Value =
            serde_json::from_str(&run_command(&["inspect", &location, "-o", "json"], "").unwrap()).unwrap();
        let files: Value = listing["files"]
            .as_array()
            .unwrap()
            .iter()
            .map(|file| json!([file["uri"], file["size"]]))
            .collect();
        assert_eq!(files, json!([[job.format_sst_uri("a"), 6], [job.format_sst_uri("b"), 7]]), "{location}");
    }
    assert!(
        run_command(&["inspect", &job.resolve_path("")], "")
            .unwrap_err()
            .contains("no complete checkpoint (found job)")
    );
}

#[test]
fn inspect_reports_truncated_metadata_instead_of_using_an_older_checkpoint() {
    let job = JobFixture::new();
    job.write_checkpoint(1, &[("a", 5)]);
    job.write_checkpoint(2, &[("a", 5)]);
    fs::File::options()
        .write(true)
        .open(job.resolve_path("job/chk-2/_metadata"))
        .unwrap()
        .set_len(70)
        .unwrap();
    assert!(
        run_command(&["inspect", &job.resolve_path("job")], "")
            .unwrap_err()
            .contains("chk-2/_metadata: _metadata is truncated")
    );
}

#[test]
fn prefetch_downloads_once_repairs_corruption_and_deletes_only_stale_cache_entries() {
    let (job, large_size) = (JobFixture::new(), (20 << 20) + 3);
    job.write_checkpoint(1, &[("large", large_size), ("small", 10), ("empty", 0)]);
    assert!(job.run_prefetch(&[]).unwrap().contains("3 files, 20.0Mi, of which 20.0Mi"));
    assert!(fs::read(job.get_cache_path("large")).unwrap() == generate_content(large_size));

    fs::write(job.get_cache_path("small"), [0; 10]).unwrap();
    assert!(job.run_prefetch(&[]).unwrap().contains("of which 10 were"));
    assert_eq!(fs::read(job.get_cache_path("small")).unwrap(), generate_content(10));

    fs::write(job.resolve_path("cache/objects/notes"), "mine").unwrap();
    job.write_checkpoint(2, &[("small", 10)]);
    job.run_prefetch(&[]).unwrap();
    assert!(
        !job.get_cache_path("large").exists() && Path::new(&job.resolve_path("cache/objects/notes")).exists()
    );
}

#[test]
fn prefetch_reports_and_does_not_cache_a_wrong_sized_or_missing_file() {
    let job = JobFixture::new();
    job.write_checkpoint(1, &[("a", 10), ("b", 10)]);
    fs::write(job.resolve_path("job/shared/a"), generate_content(11)).unwrap();
    assert!(
        job.run_prefetch(&[])
            .unwrap_err()
            .contains("shared/a: the object has 11 bytes, but the checkpoint expects 10")
    );
    assert!(!job.get_cache_path("a").exists() && job.get_cache_path("b").exists());

    fs::remove_file(job.resolve_path("job/shared/a")).unwrap();
    assert!(job.run_prefetch(&[]).unwrap_err().contains("shared/a: the object does not exist"));
}

#[test]
fn prefetch_respects_the_size_limit_and_the_free_space_limit() {
    let job = JobFixture::new();
    job.write_checkpoint(1, &[("a", 10), ("b", 10)]);
    assert!(job.run_prefetch(&["--keep-free", "100"]).unwrap_err().contains("does not fit on the disk"));
    assert!(job.run_prefetch(&["--max-size", "15"]).unwrap_err().contains("do not fit in the cache's size"));
    assert!(job.get_cache_path("a").exists() && !job.get_cache_path("b").exists());
}

#[test]
fn follower_tracks_checkpoints_refills_a_deleted_cache_and_deletes_unknown_requests() {
    let job = JobFixture::new();
    let _follower = job.start_follower(&[]);
    job.write_checkpoint(1, &[("a", 10), ("b", 10)]);
    wait_until("the first checkpoint is cached", || {
        job.get_cache_path("a").exists() && job.get_cache_path("b").exists()
    });
    assert!(job.run_prefetch(&[]).unwrap_err().contains("another prefetch"));

    job.write_checkpoint(2, &[("b", 10), ("c", 10)]);
    wait_until("the second checkpoint replaces the first", || {
        job.get_cache_path("c").exists() && !job.get_cache_path("a").exists()
    });

    fs::rename(job.resolve_path("cache"), job.resolve_path("deleted")).unwrap();
    wait_until("the cache is refilled", || job.get_cache_path("b").exists());

    let request = job.resolve_path(&format!("cache/wanted/{}", "0".repeat(64)));
    fs::write(&request, "").unwrap();
    wait_until("the request is deleted", || !Path::new(&request).exists());
}

#[test]
fn follower_respects_the_bandwidth_limit_until_unthrottled() {
    let job = JobFixture::new();
    // At the bandwidth limit, this download would take longer than the timeout of `wait_until`.
    job.write_checkpoint(1, &[("a", 100 << 20)]);
    let _follower = job.start_follower(&["--bandwidth=1Mi"]);
    wait_until("the follower reports lag", || {
        job.read_status().is_some_and(|status| status["lagSeconds"].as_u64() > Some(0))
    });
    assert!(!job.get_cache_path("a").exists());

    wait_until("the file is cached", || {
        fs::write(job.resolve_path("cache/hurry"), "x").is_ok() && job.get_cache_path("a").exists()
    });
    assert!(job.run_prefetch(&["--bandwidth=100"]).unwrap_err().contains("at least 1Mi"));
    for flag in ["--bandwidth=999999999999999Ti", "--max-size=999999999999999Ti"] {
        assert!(job.run_prefetch(&[flag]).unwrap_err().contains("must be at most"), "{flag}");
    }
}

#[test]
fn follower_tracks_a_job_whose_checkpoint_ids_restart_at_one() {
    let job = JobFixture::new();
    job.write_checkpoint(5000, &[("last-run", 10)]);
    let _follower = job.start_follower(&[]);
    wait_until("the previous run's checkpoint is cached", || job.get_cache_path("last-run").exists());
    job.write_checkpoint(1, &[("this-run", 10)]);
    wait_until("the current run's checkpoint replaces it", || {
        job.get_cache_path("this-run").exists() && !job.get_cache_path("last-run").exists()
    });
}

#[test]
fn follower_frees_disk_space_and_reports_the_excluded_files() {
    let job = JobFixture::new();
    job.write_checkpoint(1, &[("a", 10), ("b", 10)]);
    job.run_prefetch(&[]).unwrap();
    let _follower = job.start_follower(&["--keep-free", "100"]);
    wait_until("the follower reports that the files do not fit", || {
        job.read_status().is_some_and(|status| status["excessBytes"] == 20)
    });
    assert!(!job.get_cache_path("a").exists());
}

#[test]
fn follower_without_a_checkpoint_writes_no_heartbeat_and_exits_after_its_timeout() {
    let job = JobFixture::new();
    let error = job.run_prefetch(&["--follow", "--give-up-after", "1"]).unwrap_err();
    assert!(error.contains("has no complete checkpoint"), "{error}");
    assert!(
        Path::new(&job.resolve_path("cache/status.json")).exists()
            && !Path::new(&job.resolve_path("cache/heartbeat")).exists()
    );
}

#[test]
fn render_diff_shows_coordinator_and_worker_for_each_deployment_mode() {
    for (job, profile, memory) in [
        ("flink-standalone", "profile", ("2Gi", "2508Mi")),
        ("flink-deployment", "profile", ("2Gi", "2508Mi")),
        ("spark-application-kubeflow", "spark-profile", ("2432Mi", "3239Mi")),
        ("spark-application-apache", "spark-profile", ("2432Mi", "3239Mi")),
    ] {
        let [job, profile] = [job, profile].map(|name| format!("examples/{name}.yaml"));
        let output =
            build_command(&["render", "--diff", "--profile", &profile, "--job", &job]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{job}");
        let diff = String::from_utf8(output.stdout).unwrap();
        let has_line =
            |sign, text: &str| diff.lines().any(|line| line.starts_with(sign) && line.contains(text));
        assert_eq!(diff.matches("\n+++ orders-").count(), 2, "{diff}");
        assert!(
            has_line('-', &format!("memory: {}", memory.0))
                && has_line('+', &format!("memory: {}", memory.1)),
            "{diff}"
        );
        assert!(has_line('+', "driver: statestore.dev") && has_line('+', "job: orders"), "{diff}");
    }
}

#[test]
fn completion_script_lists_the_commands() {
    assert!(run_command(&["completion", "bash"], "").unwrap().contains("doctor"));
}
