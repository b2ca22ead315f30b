//! Maps each `EngineKind` to its implementation, and queries all engines for callers that know no kind.

use strum::VariantArray;

use super::{
    flink::Flink,
    interface::Engine,
    snapshot::{CheckpointLayout, FileSinkLog, SavepointLayout},
    spark::Spark,
};
use crate::api::EngineKind;

impl EngineKind {
    pub fn implementation(self) -> &'static dyn Engine {
        match self {
            Self::Flink => &Flink,
            Self::Spark => &Spark,
        }
    }

    /// Returns the first kind, in order of declaration, whose implementation satisfies `predicate`.
    pub fn find(predicate: impl Fn(&dyn Engine) -> bool) -> Option<Self> {
        Self::VARIANTS.iter().copied().find(|kind| predicate(kind.implementation()))
    }
}

/// Returns every engine, in the order of `EngineKind`'s values.
pub fn list_engines() -> impl Iterator<Item = &'static dyn Engine> {
    EngineKind::VARIANTS.iter().map(|kind| kind.implementation())
}

fn list_savepoint_layouts() -> impl Iterator<Item = &'static dyn SavepointLayout> {
    list_engines().filter_map(|engine| engine.snapshot_strategy().savepoint_layout())
}

fn list_checkpoint_layouts() -> impl Iterator<Item = &'static dyn CheckpointLayout> {
    list_engines().filter_map(|engine| engine.snapshot_strategy().checkpoint_layout())
}

/// Returns the format of the file sink log of every engine that has one.
pub fn list_file_sink_logs() -> impl Iterator<Item = &'static FileSinkLog> {
    list_checkpoint_layouts().filter_map(|layout| layout.file_sink_log())
}

/// Calls `Engine::parse_job_name` of every engine, and returns the first match.
pub fn parse_job_name(pod_name: &str) -> Option<&str> {
    list_engines().find_map(|engine| engine.parse_job_name(pod_name))
}

/// Calls `Engine::find_partition_directory` of every engine, and returns the first match.
pub fn find_partition_directory(sst_uri: &str) -> Option<&str> {
    list_engines().find_map(|engine| engine.find_partition_directory(sst_uri))
}

/// Returns whether `SavepointLayout::is_savepoint_directory` holds for any engine.
pub fn is_savepoint_directory(name: &str) -> bool {
    list_savepoint_layouts().any(|layout| layout.is_savepoint_directory(name))
}

/// Returns whether `SavepointLayout::is_savepoint_file` holds for any engine.
pub fn is_savepoint_file(path: &str) -> bool {
    list_savepoint_layouts().any(|layout| layout.is_savepoint_file(path))
}

/// Returns whether `CheckpointLayout::is_pool_file` holds for any engine.
pub fn is_pool_file(name: &str) -> bool {
    list_checkpoint_layouts().any(|layout| layout.is_pool_file(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::pod::Role;

    #[test]
    fn minimal_pod_is_detected_by_its_own_engine_only() {
        for kind in EngineKind::VARIANTS {
            for role in [Role::Coordinator, Role::Worker] {
                let pod = kind.implementation().build_minimal_pod(role, "orders");
                let pod = serde_json::from_value(pod).unwrap();
                for detector in EngineKind::VARIANTS {
                    let detected = detector.implementation().detect_member(&pod).map(|member| member.role);
                    assert_eq!(detected, (detector == kind).then_some(role), "{detector:?} on {kind:?}");
                }
            }
        }
    }

    /// `statestore archive copy` and `adopt` have no flag for the engine, and select it by its strategy.
    #[test]
    fn each_snapshot_strategy_selects_exactly_one_engine() {
        assert_eq!((list_savepoint_layouts().count(), list_checkpoint_layouts().count()), (1, 1));
    }
}
