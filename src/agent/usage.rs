//! Measures the disk usage of a pod's directory. The pod controls the tree, so the traversal is bounded.

use std::collections::HashSet;

use cap_std::fs::{Dir, MetadataExt};

const MAX_ENTRIES: usize = 500_000;
const MAX_DEPTH: usize = 32;

/// Returns the allocated bytes below `directory`. A file with several hard links, which checkpoints create,
/// counts once.
pub fn measure_used_bytes(directory: &Dir) -> u64 {
    let (mut stack, mut linked_inodes, mut used_bytes) =
        (Vec::from_iter(directory.entries()), HashSet::new(), 0);
    for _ in 0..MAX_ENTRIES {
        let Some(entries) = stack.last_mut() else { break };
        let Some(Ok(entry)) = entries.next() else {
            stack.pop();
            continue;
        };
        let Ok(metadata) = entry.metadata() else { continue };
        if metadata.is_dir() && stack.len() < MAX_DEPTH {
            stack.extend(entry.open_dir().and_then(|child| child.entries()));
        } else if metadata.is_file() && (metadata.nlink() == 1 || linked_inodes.insert(metadata.ino())) {
            used_bytes += metadata.blocks() * 512;
        }
    }
    used_bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_and_sparse_regions_are_not_counted() {
        let root = tempfile::tempdir().unwrap();
        let directory = Dir::open_ambient_dir(root.path(), cap_std::ambient_authority()).unwrap();
        directory.create_dir_all("pod/db").unwrap();
        for file in ["pod/db/1.sst", "pod/2.sst", "other"] {
            directory.write(file, vec![1; 1 << 20]).unwrap();
        }
        directory.hard_link("pod/db/1.sst", &directory, "pod/checkpoint.sst").unwrap();
        directory.symlink("../other", "pod/link").unwrap();
        directory.create("pod/sparse").unwrap().set_len(1 << 30).unwrap();
        assert_eq!(measure_used_bytes(&directory.open_dir("pod").unwrap()), 2 << 20);
    }
}
