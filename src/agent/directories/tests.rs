use std::os::unix::fs::symlink;

use super::*;

const RETENTION: Duration = Duration::from_secs(600);
const HOOK_STATUS: &str = r#"{"jemalloc":true,"periods":[[1, 7, 0, 0]]}"#;

struct NodeFixture {
    disk: tempfile::TempDir,
    directories: Directories,
}

impl NodeFixture {
    fn new() -> Self {
        let disk = tempfile::tempdir().unwrap();
        Self { directories: Directories::open(disk.path()).unwrap(), disk }
    }

    /// Returns the path of the job's directory.
    fn start_pod(&self, uid: &str) -> PathBuf {
        fs::create_dir_all(self.get_kubelet_path().join(uid)).unwrap();
        self.directories.add_pod(&build_job_key(), &parse_uid(uid)).unwrap()
    }

    /// Starts a pod, and returns the path of its `hook.json`.
    fn start_worker(&self, uid: &str) -> PathBuf {
        self.start_pod(uid).join("pods").join(uid).join(HOOK_STATUS_FILE)
    }

    fn get_kubelet_path(&self) -> PathBuf {
        self.disk.path().join("kubelet")
    }

    fn sweep_after(&self, delay: Duration) {
        self.directories.sweep_jobs(&self.get_kubelet_path(), RETENTION, SystemTime::now() + delay).unwrap();
    }
}

fn build_job_key() -> JobKey {
    JobKey::new("shop", "orders", "web").unwrap()
}

fn parse_uid(uid: &str) -> PathComponent {
    PathComponent::new("uid", uid).unwrap()
}

#[test]
fn sweep_deletes_the_directory_of_a_deleted_pod_without_following_its_links() {
    let node = NodeFixture::new();
    let job = node.start_pod("deleted");
    node.start_pod("running");
    symlink(node.get_kubelet_path(), job.join("pods/deleted/link")).unwrap();
    fs::remove_dir(node.get_kubelet_path().join("deleted")).unwrap();

    node.sweep_after(Duration::ZERO);
    assert_eq!(list_children(&job.join("pods")).collect::<Vec<_>>(), [job.join("pods/running")]);
    assert_eq!(list_children(&node.directories.get_jobs_path().join(".trash")).count(), 0);
    assert!(node.get_kubelet_path().join("running").exists());
}

#[test]
fn cache_is_emptied_after_the_retention_and_job_is_deleted_after_its_last_pod() {
    let node = NodeFixture::new();
    let job = node.start_pod("worker");
    fs::write(job.join("cache/file"), "x").unwrap();
    node.sweep_after(RETENTION / 2);
    assert!(job.join("cache/file").exists());

    node.sweep_after(RETENTION * 2);
    assert!(
        !job.join("cache/file").exists() && job.join("cache").exists() && job.join("pods/worker").exists()
    );

    node.directories.remove_pod(&parse_uid("worker")).unwrap();
    node.sweep_after(RETENTION * 2);
    assert_eq!(list_children(&node.directories.get_jobs_path()).count(), 0);
}

#[test]
fn symbolic_links_that_replace_job_subdirectories_are_not_followed() {
    let node = NodeFixture::new();
    let job = node.start_pod("root");
    let foreign_pod = node.directories.get_jobs_path().join("other/orders/web/pods/foreign");
    fs::create_dir_all(node.get_kubelet_path().join("foreign")).unwrap();
    create_directory(&foreign_pod, 0o700).unwrap();
    for (directory, target) in [("pods", Path::new("../../..")), ("cache", &foreign_pod)] {
        fs::remove_dir_all(job.join(directory)).unwrap();
        symlink(target, job.join(directory)).unwrap();
    }

    assert!(node.directories.add_pod(&build_job_key(), &parse_uid("next")).is_err());
    node.directories.remove_pod(&parse_uid("other")).unwrap();
    node.sweep_after(Duration::ZERO);
    assert_eq!(fs::metadata(foreign_pod).unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn subtasks_are_read_from_the_local_recovery_directories() {
    let node = NodeFixture::new();
    let local_state = node.start_pod("worker").join("pods/worker/tm_web-1/localState");
    for directory in
        ["aid_1/jid_a/vtx_b_sti_3", "aid_1/jid_a/vtx_c_sti_3", "aid_2/jid_a/vtx_b_sti_10", "other"]
    {
        fs::create_dir_all(local_state.join(directory)).unwrap();
    }
    assert_eq!(node.directories.read_job_reports(SystemTime::now())[0].subtasks["worker"], [3, 10].into());
}

#[test]
fn only_a_small_regular_status_file_is_reported() {
    use rustix::fs::{CWD, FileType, Mode, mknodat};

    let node = NodeFixture::new();
    fs::write(node.start_worker("valid"), HOOK_STATUS).unwrap();
    symlink(node.start_worker("valid"), node.start_worker("link")).unwrap();
    fs::write(node.start_worker("oversized"), " ".repeat(20_000) + HOOK_STATUS).unwrap();
    mknodat(CWD, node.start_worker("fifo"), FileType::Fifo, Mode::RUSR, 0).unwrap();

    let reports = node.directories.read_job_reports(SystemTime::now());
    assert_eq!(reports[0].hooks.keys().collect::<Vec<_>>(), ["valid"]);
    assert_eq!(
        (reports[0].namespace.as_str(), reports[0].hooks["valid"].periods[0].linked_bytes),
        ("shop", 7)
    );
}

#[test]
fn status_with_an_unsupported_version_is_not_reported() {
    let node = NodeFixture::new();
    fs::write(node.start_worker("current"), r#"{"version":1,"jemalloc":true,"periods":[]}"#).unwrap();
    fs::write(node.start_worker("newer"), r#"{"version":2,"jemalloc":true,"periods":[]}"#).unwrap();
    let reports = node.directories.read_job_reports(SystemTime::now());
    assert_eq!(reports[0].hooks.keys().collect::<Vec<_>>(), ["current"]);
}

#[test]
fn command_is_written_to_its_control_file_once_the_job_has_a_pod() {
    let (node, command) = (NodeFixture::new(), AgentCommand::ExpectPartitions(["a".into()].into()));
    let error = node.directories.write_control_file(&build_job_key(), &command).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::NotFound);

    let job = node.start_pod("follower");
    node.directories.write_control_file(&build_job_key(), &command).unwrap();
    assert_eq!(fs::read_to_string(job.join("cache/expected.json")).unwrap(), r#"["a"]"#);
}
