//! Parses a snapshot schedule and computes its slots, the times at which a snapshot is due. No I/O.

use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};
use jiff::{Timestamp, tz::TimeZone};

use super::{Snapshots, condition::to_stored_time, field_error::FieldError};

pub struct Schedule {
    cron: Cron,
    zone: TimeZone,
}

impl Schedule {
    pub fn from_spec(snapshots: &Snapshots) -> Result<Option<Self>, FieldError> {
        let build_error = |field, cause| FieldError { field: format!("spec.snapshots.{field}"), cause };
        let zone = snapshots.time_zone.as_deref().unwrap_or("UTC");
        let zone = TimeZone::get(zone).map_err(|_| {
            build_error(
                "timeZone",
                format!("{zone:?} is not a known time zone; use a name such as Europe/Berlin"),
            )
        })?;
        let Some(text) = &snapshots.schedule else { return Ok(None) };
        let fields: Vec<_> = text.split_whitespace().collect();
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).build();
        let cause = match (parser.parse(&fields.join(" ")), fields.len()) {
            (_, 6) => format!("has 6 fields; use 5, without seconds: {:?}", fields[1..].join(" ")),
            (Ok(cron), _) => {
                let schedule = Self { cron, zone };
                // Every valid date occurs within a few years of this fixed time.
                match Timestamp::from_second(1_800_000_000).ok().and_then(|now| schedule.find_next_slot(now))
                {
                    Some(_) => return Ok(Some(schedule)),
                    None => "matches no valid date".to_owned(),
                }
            }
            (Err(error), 5) => format!("cannot be parsed: {error}"),
            (Err(_), _) => "must have 5 fields: minute, hour, day, month and weekday".to_owned(),
        };
        Err(build_error("schedule", format!("{text:?} {cause}")))
    }

    pub fn find_next_slot(&self, time: Timestamp) -> Option<Timestamp> {
        let time = to_stored_time(time).0.to_zoned(self.zone.clone());
        Some(self.cron.find_next_occurrence(&time, false).ok()?.timestamp())
    }

    /// Returns the newest slot from `first_slot` to `now` inclusive. After downtime, only that slot runs.
    pub fn find_due_slot(&self, first_slot: Timestamp, now: Timestamp) -> Option<Timestamp> {
        let time = to_stored_time(now).0.to_zoned(self.zone.clone());
        let find_latest =
            || self.cron.find_previous_occurrence(&time, true).ok().map(|slot| slot.timestamp());
        (first_slot <= now)
            .then(|| find_latest().filter(|slot| *slot <= now).unwrap_or(first_slot).max(first_slot))
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn parse_schedule(text: &str, zone: &str) -> Result<Schedule, String> {
        let fields = serde_json::json!({"location": "s3://b", "schedule": text, "timeZone": zone});
        Schedule::from_spec(&serde_json::from_value(fields).unwrap())
            .map(Option::unwrap)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn invalid_schedule_is_rejected_with_its_cause() {
        for (text, zone, message) in [
            ("0 0 */6 * * *", "UTC", r#"has 6 fields; use 5, without seconds: "0 */6 * * *""#),
            ("0 0", "UTC", "must have 5 fields"),
            ("61 0 * * *", "UTC", "cannot be parsed"),
            ("0 0 30 2 *", "UTC", "matches no valid date"),
            ("0 0 * * *", "Berlin", "spec.snapshots.timeZone"),
        ] {
            let error = parse_schedule(text, zone).err().unwrap();
            assert!(error.contains(message), "{error}");
        }
        assert!(
            parse_schedule(" 0  */6 * * *\r\n", "UTC").is_ok() && parse_schedule("@daily", "UTC").is_ok()
        );
    }

    fn generate_time_zones() -> impl Strategy<Value = &'static str> {
        prop::sample::select(vec!["Europe/Berlin", "America/New_York", "Australia/Lord_Howe", "Asia/Kolkata"])
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn daily_schedule_runs_once_on_every_day_of_a_year(minute in 0..60, hour in 1..4, zone in generate_time_zones()) {
            let schedule = parse_schedule(&format!("{minute} {hour} * * *"), zone).unwrap();
            let date = |time: Timestamp| time.in_tz(zone).unwrap().date();
            let mut slot = schedule.find_next_slot("2027-01-01T00:00:00Z".parse().unwrap()).unwrap();
            for _ in 0..366 {
                let next = schedule.find_next_slot(slot).unwrap();
                prop_assert_eq!(date(next), date(slot).tomorrow().unwrap());
                // The hour that repeats at the end of daylight saving time must not make the last slot due again.
                prop_assert_eq!(schedule.find_due_slot(next, slot + SignedDuration::from_mins(90)), None);
                prop_assert_eq!(schedule.find_due_slot(next, next), Some(next));
                slot = next;
            }
        }

        #[test]
        fn after_downtime_only_the_newest_slot_is_due(step in 5..40, hours in 0..48i64, downtime_seconds in 0..200_000i64, zone in generate_time_zones()) {
            let schedule = parse_schedule(&format!("*/{step} * * * *"), zone).unwrap();
            // Daylight saving time ends in Berlin on the second day.
            let start: Timestamp = "2027-10-30T00:00:00Z".parse().unwrap();
            let first_slot = schedule.find_next_slot(start + SignedDuration::from_hours(hours)).unwrap();
            let now = first_slot + SignedDuration::from_secs(downtime_seconds);
            let due = schedule.find_due_slot(first_slot, now).unwrap();
            prop_assert!(first_slot <= due && due <= now && schedule.find_next_slot(due).unwrap() > now);
        }
    }
}
