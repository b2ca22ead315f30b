//! The settings that determine how soon Flink detects a lost worker.

use std::time::Duration;

use super::config::{JobConfig, build_setting};
use crate::{api::Recovery, engine::Setting};

const TIMEOUT_KEY: &str = "heartbeat.timeout";
const DEFAULT_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(50);
const DETECTION_VARIABLE: &str = "STATESTORE_DETECTION_SECONDS";

/// Heartbeats cannot distinguish a paused JVM from a dead node, so their timeout is never shortened. The
/// timeout is raised if it would expire before the profile's explicit `detectionSeconds`.
pub fn build_coordinator_settings(recovery: &Recovery, config: &JobConfig) -> Vec<Setting> {
    let mut settings = Vec::new();
    if let Some(count) = recovery.spare_workers {
        settings.push(build_setting("slotmanager.redundant-taskmanager-num", count.to_string()));
    }
    let timeout_seconds = read_heartbeat_timeout(config).as_secs_f64();
    if let Some(seconds) = recovery.detection_seconds.filter(|seconds| f64::from(*seconds) > timeout_seconds)
    {
        settings.extend([
            build_setting(TIMEOUT_KEY, format!("{seconds}s")),
            build_setting("heartbeat.interval", format!("{}s", (seconds / 5).clamp(1, 10))),
            // Without this, two refused heartbeat connections would fail the worker long before the timeout.
            build_setting("heartbeat.rpc-failure-threshold", "-1"),
        ]);
    }
    settings
}

/// Returns the variable that makes the JobManager's hook probe its workers. The default detection time applies
/// only if `config` is readable and has no heartbeat settings.
pub fn build_detection_variable(
    recovery: &Recovery,
    config: Option<&JobConfig>,
) -> Option<(&'static str, String)> {
    (recovery.detection_seconds.is_some()
        || config.is_some_and(|config| !config.has_key_with_prefix("heartbeat.")))
    .then(|| (DETECTION_VARIABLE, recovery.get_detection_seconds().to_string()))
}

/// A worker inherits its JobManager's arguments and can outlive that JobManager. With a shorter timeout
/// than `job_config` has, it would keep disconnecting from the next one.
pub fn reset_inherited_timeout(inherited: &JobConfig, job_config: &JobConfig) -> Option<Setting> {
    let timeout = read_heartbeat_timeout(job_config);
    (read_heartbeat_timeout(inherited) < timeout)
        .then(|| build_setting(TIMEOUT_KEY, format!("{}ms", timeout.as_millis())))
}

fn read_heartbeat_timeout(config: &JobConfig) -> Duration {
    config.get(&[TIMEOUT_KEY]).and_then(parse_duration).unwrap_or(DEFAULT_HEARTBEAT_TIMEOUT)
}

/// Parses Flink's notation, in which a bare number is milliseconds: `50000`, `50 s`, `2min`, `PT2M`.
fn parse_duration(text: &str) -> Option<Duration> {
    let duration = text.parse::<jiff::SignedDuration>().ok().and_then(|duration| duration.try_into().ok());
    duration.or_else(|| text.parse().ok().map(Duration::from_millis))
}
