//! Computes a TaskManager's memory layout with Flink's algorithm, exact to the byte.

use super::config::JobConfig;
use crate::{api::MemoryPart, engine::notation::parse_memory_size};

const MIB: u64 = 1 << 20;

#[derive(Debug, PartialEq)]
pub struct ProcessMemory {
    pub heap: u64,
    metaspace: u64,
    off_heap: u64,
    pub network: u64,
    pub managed: u64,
    overhead: u64,
}

/// Reads the keys under `taskmanager.memory.`. Each method returns `None` for a value that Flink would reject.
struct MemoryOptions<'a>(&'a JobConfig);

impl MemoryOptions<'_> {
    fn get_text(&self, name: &str) -> Option<&str> {
        self.0.get(&[&format!("taskmanager.memory.{name}")])
    }

    fn has_key(&self, name: &str) -> bool {
        self.get_text(name).is_some()
    }

    fn get_size(&self, name: &str) -> Option<u64> {
        parse_memory_size(self.get_text(name)?)
    }

    fn get_size_or(&self, name: &str, default: u64) -> Option<u64> {
        self.get_text(name).map_or(Some(default), parse_memory_size)
    }

    fn get_fraction(&self, name: &str, default: f32) -> Option<f64> {
        let fraction =
            self.get_text(&format!("{name}.fraction")).map_or(Some(default), |text| text.parse().ok());
        fraction.map(f64::from).filter(|fraction| (0.0..1.0).contains(fraction))
    }

    /// Returns the size of the part `name`: its fraction (by default 0.1) of a total, limited by its `min` and
    /// `max` keys. The total is `base` if `is_base_total`, and otherwise `base` plus this part.
    fn compute_bounded_size(
        &self,
        name: &str,
        base: u64,
        is_base_total: bool,
        [default_min, default_max]: [u64; 2],
    ) -> Option<u64> {
        let fraction = self.get_fraction(name, 0.1)?;
        let share = multiply_bytes(base, if is_base_total { fraction } else { fraction / (1.0 - fraction) })?;
        let get_bound = |end: &str, default| self.get_size_or(&format!("{name}.{end}"), default);
        Some(share.min(get_bound("max", default_max)?).max(get_bound("min", default_min)?))
    }
}

/// Like Flink, multiplies `bytes` by the shortest decimal representation of `factor`, and truncates the
/// product.
fn multiply_bytes(bytes: u64, factor: f64) -> Option<u64> {
    let text = factor.to_string();
    let (integer_part, decimals) = text.split_once('.').unwrap_or((&text, ""));
    let digits: u128 = format!("{integer_part}{decimals}").parse().ok()?;
    (digits.checked_mul(bytes.into())? / 10u128.checked_pow(decimals.len().try_into().ok()?)?).try_into().ok()
}

impl ProcessMemory {
    /// Returns `None` if `config` sets no total size, or if its sizes are inconsistent.
    pub fn from_config(config: &JobConfig) -> Option<Self> {
        const NETWORK_BOUNDS: [u64; 2] = [64 * MIB, u64::MAX];
        const OVERHEAD_BOUNDS: [u64; 2] = [192 * MIB, 1024 * MIB];
        let options = MemoryOptions(config);
        let metaspace = options.get_size_or("jvm-metaspace.size", 256 * MIB)?;
        let framework_heap = options.get_size_or("framework.heap.size", 128 * MIB)?;
        let off_heap = options.get_size_or("framework.off-heap.size", 128 * MIB)?;
        let off_heap = off_heap.checked_add(options.get_size_or("task.off-heap.size", 0)?)?;
        let sum_non_network = |task_heap: u64, managed: u64| {
            [framework_heap, off_heap, managed].into_iter().try_fold(task_heap, u64::checked_add)
        };

        let (process, task_heap) = (options.get_size("process.size"), options.get_size("task.heap.size"));
        let flink_size =
            match (options.get_size("flink.size"), task_heap.zip(options.get_size("managed.size"))) {
                (Some(flink_size), _) => flink_size,
                (None, Some((task_heap, managed))) => {
                    let others = sum_non_network(task_heap, managed)?;
                    others.checked_add(options.compute_bounded_size(
                        "network",
                        others,
                        false,
                        NETWORK_BOUNDS,
                    )?)?
                }
                (None, None) => {
                    let overhead =
                        options.compute_bounded_size("jvm-overhead", process?, true, OVERHEAD_BOUNDS)?;
                    process?.checked_sub(overhead)?.checked_sub(metaspace)?
                }
            };
        let managed = match options.has_key("managed.size") {
            true => options.get_size("managed.size")?,
            false => multiply_bytes(flink_size, options.get_fraction("managed", 0.4)?)?,
        };
        let (task_heap, network) = match task_heap {
            Some(task_heap) => (task_heap, flink_size.checked_sub(sum_non_network(task_heap, managed)?)?),
            None => {
                let network = options.compute_bounded_size("network", flink_size, true, NETWORK_BOUNDS)?;
                (flink_size.checked_sub(sum_non_network(network, managed)?)?, network)
            }
        };
        let non_overhead = flink_size.checked_add(metaspace)?;
        let overhead = match process {
            Some(process) => process.checked_sub(non_overhead)?,
            None => options.compute_bounded_size("jvm-overhead", non_overhead, false, OVERHEAD_BOUNDS)?,
        };
        Some(Self { heap: framework_heap + task_heap, metaspace, off_heap, network, managed, overhead })
    }

    pub fn list_parts(&self) -> Vec<MemoryPart> {
        vec![
            MemoryPart::new("heap", self.heap),
            MemoryPart::new("metaspace", self.metaspace),
            MemoryPart::new("direct", self.off_heap),
            MemoryPart::new("network", self.network),
            MemoryPart::new("managed", self.managed),
            MemoryPart::new("JVM overhead", self.overhead),
        ]
    }
}

/// Returns the memory that `config` gives RocksDB outside of managed memory. Flink omits it from the pod's
/// size.
pub fn get_user_rocksdb_memory(config: &JobConfig) -> Option<MemoryPart> {
    let get_value = |name: &str| config.get(&[&format!("state.backend.rocksdb.memory.{name}")]);
    let bytes = match get_value("fixed-per-slot") {
        Some(size) => {
            let slots =
                config.get(&["taskmanager.numberOfTaskSlots"]).map_or(Some(1), |slots| slots.parse().ok())?;
            parse_memory_size(size)?.checked_mul(slots)?
        }
        None => {
            parse_memory_size(get_value("fixed-per-tm").filter(|_| get_value("managed") == Some("false"))?)?
        }
    };
    Some(MemoryPart::new("RocksDB, as the job sets it", bytes))
}
