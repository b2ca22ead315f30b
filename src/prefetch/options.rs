//! The options of `statestore prefetch`.

use anyhow::{Result, ensure};

use crate::{
    api::{ByteSize, MAX_BANDWIDTH, MAX_DISK_SIZE},
    store::Location,
};

#[derive(clap::Args, Clone, Debug)]
pub struct PrefetchOptions {
    /// Keep running, and follow the newest checkpoint
    #[arg(long)]
    pub follow: bool,
    /// Fetch only RocksDB's files, which are the files that the hook can serve to the engine
    #[arg(long)]
    pub rocksdb_only: bool,
    /// The number of parallel requests; each uses about 2 MiB of memory
    #[arg(long = "connections", value_name = "CONNECTIONS", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub connection_count: u16,
    /// The maximum download rate per second, such as 100Mi; it does not apply during a restore
    #[arg(long, value_name = "SIZE", value_parser = parse_bandwidth)]
    pub bandwidth: Option<ByteSize>,
    /// Adapt the maximum download rate to the size of the state and its rate of new files
    #[arg(long, conflicts_with = "bandwidth", hide = true)]
    pub adaptive_bandwidth: bool,
    /// The maximum size of the cache, such as 200Gi
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size(text, MAX_DISK_SIZE))]
    pub max_size: Option<ByteSize>,
    /// The percentage of the disk to leave free
    #[arg(long = "keep-free", value_name = "PERCENT", default_value_t = 0, value_parser = clap::value_parser!(u8).range(0..=100))]
    pub headroom_percent: u8,
    /// With --follow, exit once the checkpoints have been unreadable for this long
    #[arg(long = "give-up-after", value_name = "SECONDS", requires = "follow")]
    pub unreadable_timeout_seconds: Option<u64>,
    /// With --follow, fetch a partition only when a hook requests one of its files
    #[arg(long, requires = "follow")]
    pub on_demand: bool,
    /// With --on-demand, a partition to cache without a request, as LOCATION/slots/SUBTASK for Flink or LOCATION/state/OPERATOR/PARTITION for Spark; repeatable
    #[arg(long = "keep", value_name = "DIRECTORY", requires = "on_demand", value_parser = parse_partition_directory)]
    pub assigned_partitions: Vec<String>,
    /// With --on-demand, read the partitions to cache from assignment.json in DIR, and keep every file until it exists
    #[arg(long, requires = "on_demand", conflicts_with = "assigned_partitions", hide = true)]
    pub await_assignment: bool,
    /// A location to cache in full for a restore, even with --on-demand; repeatable
    #[arg(id = "also", long = "also", value_name = "LOCATION", value_parser = Location::from_argument, hide = true)]
    pub restore_locations: Vec<Location>,
    /// For Flink, a savepoint that the job was restored from in CLAIM mode; repeatable
    #[arg(long = "claimed-savepoint", value_name = "LOCATION", value_parser = Location::from_argument)]
    pub claimed_savepoints: Vec<Location>,
}

fn parse_bandwidth(text: &str) -> Result<ByteSize> {
    let size = parse_size(text, MAX_BANDWIDTH)?;
    ensure!(
        size >= ByteSize::mebibytes(1),
        "the bandwidth must be at least 1Mi; a number without a unit counts bytes"
    );
    Ok(size)
}

fn parse_partition_directory(text: &str) -> Result<String> {
    Ok(Location::from_argument(text)?.to_string())
}

fn parse_size(text: &str, max_size: ByteSize) -> Result<ByteSize> {
    let size: ByteSize = text.parse()?;
    ensure!(size <= max_size, "the size must be at most {max_size}");
    Ok(size)
}
