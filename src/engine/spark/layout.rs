//! The layout of a query's checkpoint directory.
//!
//! ```text
//! <query>/commits/<batch>                          batch N leaves state version N + 1
//! <query>/state/<operator>/<partition>[/<store>]/  version files, and SSTs/
//! ```

pub const COMMITS: &str = "commits";
pub const OFFSETS: &str = "offsets";
pub const STATE: &str = "state";
pub const SSTS: &str = "SSTs";
pub const LOGS: &str = "logs";

/// Parses a partition's `directory` into the query's directory, the operator id and the partition index.
pub fn parse_partition_directory(directory: &str) -> Option<(&str, u32, u32)> {
    let (rest, partition) = directory.rsplit_once('/')?;
    let (rest, operator) = rest.rsplit_once('/')?;
    Some((rest.strip_suffix(STATE)?.strip_suffix('/')?, operator.parse().ok()?, partition.parse().ok()?))
}

/// Returns the directory of the partition that the SST at `sst_uri` belongs to.
pub fn find_partition_directory(sst_uri: &str) -> Option<&str> {
    let ancestors = sst_uri.rmatch_indices('/').map(|(end, _)| &sst_uri[..end]);
    ancestors.skip(1).take(2).find(|directory| parse_partition_directory(directory).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sst_belongs_to_nearest_ancestor_partition() {
        let partition = "s3a://state/state/1/2/state/0/7";
        for relative_path in ["SSTs/9-a.sst", "left-keyToNumValues/SSTs/9-a.sst"] {
            assert_eq!(find_partition_directory(&format!("{partition}/{relative_path}")), Some(partition));
        }
        assert_eq!(parse_partition_directory(partition), Some(("s3a://state/state/1/2", 0, 7)));
        assert_eq!(find_partition_directory("s3://state/orders/1f/shared/9"), None);
    }
}
