//! Everything that differs by engine.
//!
//! The rest of the crate uses an engine only through the [`Engine`] trait, which
//! [`EngineKind::implementation`](crate::api::EngineKind::implementation) returns. To add an engine, add a
//! directory that implements the trait, a value of `EngineKind`, and that value's arm in `registry.rs`.
//!
//! The modules form three layers. `registry`, and the modules that use it (`locator`, `preview`, `restore`,
//! `translation`, `validation`), are at the top. The engines are below them, and the trait and its model
//! are at the bottom.

mod budget;
mod capabilities;
mod checkpoint;
mod claimed;
pub mod flink;
mod interface;
pub(crate) mod job_pods;
mod keys;
mod locator;
mod notation;
mod pod;
mod pod_template;
mod presets;
mod preview;
mod registry;
mod restore;
mod restore_set;
mod snapshot;
mod spark;
mod translation;
mod tuning;
mod user_disk;
mod validation;
mod view;

pub use self::{
    capabilities::{EngineCapabilities, LocalStateLayout},
    checkpoint::{Checkpoint, CheckpointOrder, CheckpointReader, CheckpointSearch, PartitionScope},
    claimed::{ClaimedFileResolver, resolve_in_snapshots},
    interface::Engine,
    locator::{CheckpointLocator, are_latest_checkpoints},
    notation::{Setting, Version},
    pod::{
        ConfigFiles, ConfigureInput, EngineMutation, JobMember, LargerHeap, ReserveSlots, Role, WorkerMemory,
    },
    pod_template::PodPreview,
    preview::{list_application_kinds, preview_pods},
    registry::{
        find_partition_directory, is_pool_file, is_savepoint_directory, is_savepoint_file, list_engines,
        list_file_sink_logs, parse_job_name,
    },
    restore_set::{Extent, FileKind, RestoreSet, StateFile, SubtaskId},
    snapshot::{
        CheckpointLayout, FileSinkLog, RestoredPart, SavepointFailure, SavepointLayout, SavepointRequest,
        SnapshotSources, SnapshotStrategy,
    },
    tuning::Tuning,
    validation::validate_profile,
    view::{
        BackgroundActivity, CheckpointProgress, FreeSlot, JobView, Partition, Partitions, RestartingJob,
        RocksDbMetrics, Route, RouteKey, Slots,
    },
};
