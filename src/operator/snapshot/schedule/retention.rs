//! Decides which snapshots of a job expire, and which StateSnapshot objects are deleted. No I/O.

use jiff::{SignedDuration, Timestamp};

use crate::api::{Retention, SnapshotPhase as Phase, StateSnapshot};

/// Until a later snapshot succeeds, this many failed snapshots are retained so that users can read their causes.
const MAX_RETAINED_FAILURES: usize = 3;

/// Returns the ready snapshots that exceed `retention` and are not pinned, in use or the newest. `snapshots` is
/// sorted oldest first.
pub fn list_expiring<'a>(
    snapshots: &[&'a StateSnapshot],
    retention: &Retention,
    is_in_use: impl Fn(&StateSnapshot) -> bool,
    now: Timestamp,
) -> Vec<&'a StateSnapshot> {
    let list_ready = || snapshots.iter().copied().rev().filter(|snapshot| snapshot.phase() == Phase::Ready);
    let newest_id = list_ready().next().map(StateSnapshot::id);
    let is_old = |snapshot: &StateSnapshot| {
        retention.days.is_some_and(|days| {
            now.duration_since(snapshot.created_at()) > SignedDuration::from_hours(24) * days
        })
    };
    let counted = list_ready().filter(|snapshot| !snapshot.spec.is_pinned).zip(1..);
    let excess = counted
        .filter(|(snapshot, rank)| *rank > retention.count || is_old(snapshot))
        .map(|(snapshot, _)| snapshot);
    excess.filter(|snapshot| Some(snapshot.id()) != newest_id && !is_in_use(snapshot)).collect()
}

/// Returns whether the object `snapshot` can be deleted once its data has been deleted.
pub fn can_delete_object(snapshot: &StateSnapshot, snapshots: &[&StateSnapshot]) -> bool {
    let list_later = || snapshots.iter().filter(|other| other.created_at() > snapshot.created_at());
    match snapshot.phase() {
        Phase::Expired => true,
        Phase::Failed if !snapshot.spec.is_pinned => {
            list_later().any(|other| other.phase() == Phase::Ready)
                // Deleting the object would release the hold.
                || !snapshot.holds_schedule() && list_later().count() >= MAX_RETAINED_FAILURES
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;
    use crate::fixtures::{build_snapshot, build_timestamp};

    const DAY: i64 = 86_400;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn retention_expires_exactly_the_unprotected_snapshots_that_exceed_its_limits(
            cases in prop::collection::vec(
                (prop::sample::select(vec!["Ready", "Ready", "Failed", "Running"]), 0..8),
                0..24,
            ),
            count in 1..6,
            days in prop::option::of(1..20),
        ) {
            let build_case = |(day, (phase, kind)): (i64, &(&str, i32))| {
                let name = format!("{}-{day}", if *kind == 0 { "needed" } else { "plain" });
                build_snapshot(&name, day * DAY, json!({"spec": {"keep": *kind == 1}, "status": {"phase": phase}}))
            };
            let snapshots: Vec<_> = (0..).zip(&cases).map(build_case).collect();
            let snapshots: Vec<_> = snapshots.iter().collect();
            let is_in_use = |snapshot: &StateSnapshot| snapshot.id().starts_with("needed");
            let expiring = list_expiring(&snapshots, &Retention { count, days }, is_in_use, build_timestamp(24 * DAY));

            let ready: Vec<_> = snapshots.iter().copied().filter(|snapshot| snapshot.phase() == Phase::Ready).collect();
            prop_assert!(expiring.iter().all(|snapshot| ready.contains(snapshot)));
            for (index, snapshot) in ready.iter().enumerate() {
                let newer_count = ready[index + 1..].iter().filter(|other| !other.spec.is_pinned).count() as i32;
                let exceeds_limits = newer_count >= count
                    || days.is_some_and(|days| snapshot.created_at() < build_timestamp((24 - i64::from(days)) * DAY));
                let is_protected = snapshot.spec.is_pinned || is_in_use(snapshot) || index + 1 == ready.len();
                prop_assert_eq!(expiring.contains(snapshot), exceeds_limits && !is_protected);
            }
        }
    }
}
