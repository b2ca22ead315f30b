//! The snapshot scheduler, which runs in each reconcile of a profile. It creates the scheduled snapshots, applies
//! retention, and computes the profile's `Snapshots` condition.

mod apply;
mod input;
mod plan;
mod prune;
mod retention;
mod runs;

pub use self::{
    apply::apply_snapshot_plan,
    input::SchedulerInput,
    plan::{SnapshotPlan, plan_snapshots},
};
