//! Compares the peak memory of a job's workers with their memory plan, and recommends a `memory.headroom`.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::api::{
    ByteSize, ConditionType, JobStatus, MIN_HEADROOM, MemoryPlan, MemoryStatus, ProfileReason,
    condition::{ConditionUpdate, to_stored_time},
};

/// Above this percentage of the limit, too little memory is left for the page cache that RocksDB reads through.
const NEAR_LIMIT_PERCENT: u64 = 95;
/// The peak usage, as a percentage of the limit, that a recommendation targets.
const TARGET_PERCENT: u64 = 85;
/// The time before less memory is recommended. A heap and a block cache fill slowly, and load has a daily cycle.
const MIN_OBSERVATION_PERIOD: SignedDuration = SignedDuration::from_hours(24);
const HEADROOM_STEP_BYTES: u64 = 64 << 20;

pub struct MemorySample<'a> {
    pub pod: &'a Pod,
    pub peak_bytes: Option<u64>,
    pub was_killed: bool,
}

/// Uses only the `samples` with the same memory plan as the newest worker, because the others do not measure that plan.
pub fn build_memory_status(
    samples: &[MemorySample],
    previous: Option<&MemoryStatus>,
    now: Timestamp,
) -> Option<MemoryStatus> {
    let planned: Vec<_> =
        samples.iter().filter_map(|sample| Some((sample, MemoryPlan::from_pod(sample.pod)?))).collect();
    let Some((_, plan)) = planned.iter().max_by_key(|(sample, _)| sample.pod.creation_timestamp()) else {
        return previous.cloned();
    };
    let previous =
        previous.filter(|status| status.limit == plan.total() && status.plan == plan.format_parts());
    let iter_samples =
        || planned.iter().filter(|(_, sample_plan)| sample_plan == plan).map(|(sample, _)| sample);
    let peaks = iter_samples()
        .filter_map(|sample| sample.peak_bytes)
        .map(|peak| ByteSize::mebibytes(peak.div_ceil(1 << 20)));
    let killed = iter_samples().rfind(|sample| sample.was_killed).map(|sample| sample.pod.name_any());
    let mut status = MemoryStatus {
        plan: plan.format_parts(),
        limit: plan.total(),
        since: previous.map_or(to_stored_time(now), |status| status.since.clone()),
        peak: peaks.chain(previous.and_then(|status| status.peak)).max(),
        oom_killed: killed.or_else(|| previous?.oom_killed.clone()),
        recommendation: None,
    };
    status.recommendation = recommend_headroom(&status, plan.headroom(), now);
    Some(status)
}

fn is_near_limit(status: &MemoryStatus) -> bool {
    status.peak.is_some_and(|peak| peak.0 > status.limit.0 / 100 * NEAR_LIMIT_PERCENT)
}

fn recommend_headroom(status: &MemoryStatus, headroom: ByteSize, now: Timestamp) -> Option<String> {
    // An OOM-killed worker needed more memory than its sampled peak.
    let required = if status.oom_killed.is_some() { status.limit } else { status.peak? };
    let limit = (required.0 / TARGET_PERCENT).saturating_mul(100);
    let recommended = limit.saturating_sub(status.limit.0 - headroom.0).max(MIN_HEADROOM.0);
    let recommended = ByteSize(recommended.checked_next_multiple_of(HEADROOM_STEP_BYTES)?);
    if status.oom_killed.is_some() || is_near_limit(status) {
        return Some(format!("raise memory.headroom from {headroom} to {recommended}"));
    }
    let can_shrink = now.duration_since(status.since.0) > MIN_OBSERVATION_PERIOD
        && recommended.0 <= headroom.0.saturating_sub(2 * HEADROOM_STEP_BYTES);
    can_shrink.then(|| format!("lower memory.headroom from {headroom} to {recommended}"))
}

/// `denial` is the name of a worker that got no added memory, and the cause.
pub fn build_condition(jobs: &[JobStatus], denial: Option<(String, String)>) -> ConditionUpdate {
    let iter_statuses = || jobs.iter().filter_map(|job| Some((&job.name, job.memory.as_ref()?)));
    let new_false = |reason, job: &str, description: String, status: &MemoryStatus| {
        let recommendation = status.recommendation.as_deref().unwrap_or_default();
        ConditionUpdate::new_false(
            ConditionType::MemoryFits,
            reason,
            format!("{job}: {description} its {}; {recommendation}", status.limit.format_rounded()),
        )
    };
    let killed = iter_statuses().find_map(|(job, status)| Some((job, status, status.oom_killed.as_ref()?)));
    // A denial takes precedence, because more headroom does not help while the cluster cannot grant it.
    if let Some((pod, cause)) = denial {
        let kill_note =
            killed.map(|(_, _, pod)| format!("; {pod} was killed for memory")).unwrap_or_default();
        ConditionUpdate::new_false(
            ConditionType::MemoryFits,
            ProfileReason::NotGranted,
            format!("{pod} keeps the job's own memory size: {cause}{kill_note}"),
        )
    } else if let Some((job, status, pod)) = killed {
        new_false(ProfileReason::OutOfMemory, job, format!("{pod} was killed at"), status)
    } else if let Some((job, status)) = iter_statuses().find(|(_, status)| is_near_limit(status)) {
        new_false(
            ProfileReason::NearLimit,
            job,
            format!("a worker used over {NEAR_LIMIT_PERCENT}% of"),
            status,
        )
    } else {
        ConditionUpdate::new_true(
            ConditionType::MemoryFits,
            ProfileReason::WithinLimit,
            "no worker is known to have come near its memory limit",
        )
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;
    use crate::{
        api::{HEADROOM_PART, MemoryPart, names::MEMORY_ANNOTATION},
        fixtures::{build_timestamp, build_worker_with},
    };

    /// Exceeds `MIN_OBSERVATION_PERIOD`.
    const NEXT_DAY_SECONDS: i64 = 25 * 3600;

    fn build_worker(second: i64, headroom: u64) -> Arc<Pod> {
        let plan = MemoryPlan(vec![
            MemoryPart::new("heap", 4000 << 20),
            MemoryPart::new(HEADROOM_PART, headroom << 20),
        ]);
        let metadata = json!({"creationTimestamp": build_timestamp(second), "annotations": {MEMORY_ANNOTATION: plan.to_string()}});
        build_worker_with("w", "n1", json!({"metadata": metadata}))
    }

    fn build_sample(pod: &Pod, peak: u64, was_killed: bool) -> MemorySample<'_> {
        MemorySample { pod, peak_bytes: Some(peak << 20), was_killed }
    }

    #[test]
    fn oom_kill_is_reported_until_the_memory_plan_changes() {
        let (old, same, larger) = (build_worker(0, 400), build_worker(1, 400), build_worker(2, 1216));
        let killed = build_memory_status(&[build_sample(&old, 4100, true)], None, build_timestamp(0));
        let replaced =
            build_memory_status(&[build_sample(&same, 900, false)], killed.as_ref(), build_timestamp(5));
        assert_eq!(replaced, killed);
        assert_eq!(build_memory_status(&[], killed.as_ref(), build_timestamp(9)), killed);
        assert_eq!(replaced.unwrap().recommendation.unwrap(), "raise memory.headroom from 400Mi to 1216Mi");

        let both = [build_sample(&old, 4100, true), build_sample(&larger, 900, false)];
        let reset = build_memory_status(&both, killed.as_ref(), build_timestamp(9)).unwrap();
        assert_eq!((reset.peak, reset.oom_killed), (Some(ByteSize::mebibytes(900)), None));
    }

    #[test]
    fn increase_is_recommended_immediately_and_decrease_after_a_day() {
        let pod = build_worker(0, 1000);
        let get_recommendation = |peak, second| {
            let first = build_memory_status(&[build_sample(&pod, peak, false)], None, build_timestamp(0));
            build_memory_status(&[build_sample(&pod, 1, false)], first.as_ref(), build_timestamp(second))
                .unwrap()
                .recommendation
        };
        assert_eq!(get_recommendation(4800, 0).unwrap(), "raise memory.headroom from 1000Mi to 1664Mi");
        assert_eq!(
            (get_recommendation(2000, 3600), get_recommendation(4300, NEXT_DAY_SECONDS)),
            (None, None)
        );
        assert_eq!(
            get_recommendation(2000, NEXT_DAY_SECONDS).unwrap(),
            "lower memory.headroom from 1000Mi to 256Mi"
        );
    }

    #[test]
    fn unparsable_memory_annotation_is_ignored() {
        let annotations = json!({MEMORY_ANNOTATION: "2Gi own + 0 RocksDB + 256Mi headroom = 2304Mi"});
        let pod = build_worker_with("w", "n1", json!({"metadata": {"annotations": annotations}}));
        assert_eq!(build_memory_status(&[build_sample(&pod, 1, true)], None, build_timestamp(0)), None);
    }
}
