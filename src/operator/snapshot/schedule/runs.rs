//! Plans the scheduled runs of one job, and checks whether they succeed on time. No I/O.

use jiff::Timestamp;
use kube::ResourceExt;

use super::input::JobInput;
use crate::api::{
    ProfileReason, Schedule, SnapshotPhase, SnapshotSpec, SnapshotsStatus, StateSnapshot,
    condition::to_stored_time,
    names::{JOB_LABEL, build_child_name},
};

/// Returns the job's `status.snapshots`, and the snapshot to create if a run is due. `schedule` is `None` if the
/// profile has no valid schedule or is suspended.
pub fn plan_run(job: &JobInput, schedule: Option<&Schedule>) -> (SnapshotsStatus, Option<StateSnapshot>) {
    let last_success = find_last_success(job);
    let last_status = last_success.and_then(|snapshot| snapshot.status.clone()).unwrap_or_default();
    let mut status = SnapshotsStatus {
        last_success: last_success.map(|snapshot| snapshot.name_any()),
        taken_at: last_status.taken_at,
        size: last_status.size,
        seconds: last_status.seconds,
        ..SnapshotsStatus::default()
    };
    let Some((schedule, expression)) = schedule.zip(job.spec.schedule.as_ref()) else {
        return (status, None);
    };
    let description = format!("{expression} in {}", job.spec.time_zone.as_deref().unwrap_or("UTC"));
    let next_run = compute_next_run(job, schedule, &description);
    status.schedule = Some(description);
    status.next_run = next_run.map(to_stored_time);
    status.held_by = find_hold(job).map(|snapshot| snapshot.name_any());

    // A second savepoint would only queue behind the first.
    let can_start = status.held_by.is_none()
        && job.snapshots.iter().all(|snapshot| !snapshot.is_active())
        && job.find_pods().is_some_and(|pods| pods.find_coordinator().is_some());
    let due_slot =
        next_run.and_then(|next_run| schedule.find_due_slot(next_run, job.now)).filter(|_| can_start);
    (status, due_slot.map(|slot| build_scheduled_snapshot(job, slot)))
}

/// The next run advances only after its snapshot is observed, and the snapshot's name is derived from its slot.
/// A crash at any point therefore neither skips nor repeats a run.
fn compute_next_run(job: &JobInput, schedule: &Schedule, description: &str) -> Option<Timestamp> {
    let stored_status = job.profile.find_job(job.name).and_then(|status| status.snapshots.as_ref());
    let stored_next_run = stored_status
        .filter(|status| status.schedule.as_deref() == Some(description))
        .and_then(|status| Some(status.next_run.as_ref()?.0));
    let slots = job.snapshots.iter().filter_map(|snapshot| Some(snapshot.spec.scheduled_for.as_ref()?.0));
    match (stored_next_run, slots.filter(|slot| *slot <= job.now).max()) {
        (Some(next_run), Some(last_slot)) if last_slot >= next_run => schedule.find_next_slot(last_slot),
        (Some(next_run), _) => Some(next_run),
        // The job was absent for so long that it was removed from the profile's status.
        (None, Some(last_slot)) if stored_status.is_none() => schedule.find_next_slot(last_slot),
        (None, _) => schedule.find_next_slot(job.now),
    }
}

fn build_scheduled_snapshot(job: &JobInput, slot: Timestamp) -> StateSnapshot {
    let profile = job.profile.name_any();
    let name = build_child_name(
        job.name,
        &slot.strftime("%Y%m%d-%H%M").to_string(),
        &format!("{profile} {}", job.name),
    );
    let scheduled_for = Some(to_stored_time(slot));
    let spec =
        SnapshotSpec { profile, job: job.name.to_owned(), format: None, is_pinned: false, scheduled_for };
    let mut snapshot = StateSnapshot::new(&name, spec);
    snapshot.labels_mut().insert(JOB_LABEL.to_owned(), job.name.to_owned());
    snapshot
}

/// Returns the reason and message if the job's snapshots are held, failing, overdue or missing. Snapshots from before
/// the last success are ignored.
pub fn check_health(job: &JobInput, schedule: Option<&Schedule>) -> Option<(ProfileReason, String)> {
    let job_name = job.name;
    if let Some(failed) = schedule.and(find_hold(job)) {
        let (name, cause) =
            (failed.name_any(), failed.condition().map_or("", |condition| &condition.message));
        let message = format!(
            "the schedule of {job_name} is held; fix the cause, then run `kubectl statestore snapshot {job_name}`, \
             whose success resumes the schedule; {name}: {cause}"
        );
        return Some((ProfileReason::ScheduleHeld, message));
    }
    let mut since_success =
        job.snapshots.iter().rev().take_while(|snapshot| snapshot.phase() != SnapshotPhase::Ready);
    if let Some((snapshot, failure)) =
        since_success.find_map(|snapshot| Some((snapshot, snapshot.find_failure()?)))
    {
        return Some((
            ProfileReason::SnapshotFailing,
            format!("{}: {}", snapshot.name_any(), failure.message),
        ));
    }
    let Some(succeeded_at) = find_last_success(job).map(StateSnapshot::created_at) else {
        return Some((ProfileReason::NoSnapshotYet, format!("{job_name} has no snapshot yet")));
    };
    let is_overdue = job.now > schedule?.find_next_slot(succeeded_at)? + job.spec.deadline();
    is_overdue.then(|| {
        (ProfileReason::Overdue, format!("the last successful snapshot of {job_name} is from {succeeded_at}"))
    })
}

fn find_last_success<'a>(job: &JobInput<'a>) -> Option<&'a StateSnapshot> {
    job.snapshots.iter().copied().rfind(|snapshot| snapshot.phase() == SnapshotPhase::Ready)
}

/// Returns the latest failed snapshot since the last success that holds the schedule.
fn find_hold<'a>(job: &JobInput<'a>) -> Option<&'a StateSnapshot> {
    let archive = job.get_archive_uri();
    let newest_first =
        job.snapshots.iter().copied().rev().filter(|snapshot| snapshot.is_in_archive(&archive));
    newest_first
        .take_while(|snapshot| snapshot.phase() != SnapshotPhase::Ready)
        .find(|snapshot| snapshot.holds_schedule())
}
