//! Selects which of the files in a `_metadata` are kept in memory. No I/O.

use std::collections::{BTreeSet, HashSet};

use super::partition_name::SubtaskSet;
use crate::engine::{Extent, FileKind, RestoreSet, StateFile};

/// Selects the subtasks of some partitions, and the subtasks that have a requested file.
pub struct SubtaskFilter {
    job_directory: String,
    /// Sorted by directory.
    partitions: Vec<(String, SubtaskSet)>,
    /// Only the last path segments, which are UUIDs, because `_metadata` may omit a claimed file's directory.
    requested_names: BTreeSet<String>,
}

impl SubtaskFilter {
    /// Ignores those `directories` that do not name a Flink partition.
    pub fn new(
        job_directory: &str,
        directories: &BTreeSet<String>,
        requested_files: &BTreeSet<String>,
    ) -> Self {
        let add_subtasks =
            |directory: &String| Some((directory.clone(), SubtaskSet::parse_directory(directory)?.1));
        Self {
            job_directory: job_directory.to_owned(),
            partitions: directories.iter().filter_map(add_subtasks).collect(),
            requested_names: requested_files.iter().map(|name| get_file_name(name).to_owned()).collect(),
        }
    }

    /// Whether parsing the `_metadata` of `restore_set` again with this filter would select the same files.
    pub fn is_satisfied_by(&self, restore_set: &RestoreSet) -> bool {
        let requested_files =
            restore_set.files.iter().filter(|file| self.is_requested(&file.uri, file.extent));
        let found_names: HashSet<_> =
            requested_files.map(|file| file.extent.format_request_name(get_file_name(&file.uri))).collect();
        found_names.len() == self.requested_names.len()
            && self.partitions.iter().map(|(directory, _)| directory).eq(restore_set.partitions.keys())
    }

    fn is_requested(&self, uri: &str, extent: Extent) -> bool {
        !self.requested_names.is_empty()
            && self.requested_names.contains(&*extent.format_request_name(get_file_name(uri)))
    }

    /// Returns the directories of the partitions that contain the subtask. A subtask outside them that has a
    /// requested file becomes a partition of its own.
    fn select_partitions(&self, operator: &str, index: u32, handles: &[FileHandle]) -> Vec<String> {
        let matches = self.partitions.iter().filter(|(_, subtasks)| subtasks.contains(operator, index));
        let mut directories: Vec<_> = matches.map(|(directory, _)| directory.clone()).collect();
        if directories.is_empty()
            && handles.iter().any(|handle| self.is_requested(&handle.uri, handle.extent))
        {
            let mut subtasks = SubtaskSet::default();
            subtasks.insert(operator, index);
            directories.push(subtasks.format_directory(&self.job_directory));
        }
        directories
    }
}

fn get_file_name(uri: &str) -> &str {
    uri.rsplit('/').next().unwrap_or(uri)
}

pub struct FileHandle {
    pub uri: String,
    pub extent: Extent,
    pub kind: FileKind,
    /// Whether the file belongs in `RestoreSet::claimed_file_names`.
    pub is_claimed: bool,
}

pub struct FileCollector<'a> {
    filter: Option<&'a SubtaskFilter>,
    /// The handles of the subtask that is being read. Any of them may be the requested one that selects it.
    pub pending_handles: Vec<FileHandle>,
    /// The URI and offset of each collected file, because several handles can reference the same bytes.
    visited: HashSet<(String, u64)>,
    pub restore_set: RestoreSet,
}

impl<'a> FileCollector<'a> {
    pub fn new(filter: Option<&'a SubtaskFilter>) -> Self {
        let partitions = filter.iter().flat_map(|filter| &filter.partitions);
        let partitions = partitions.map(|(directory, _)| (directory.clone(), BTreeSet::new())).collect();
        let restore_set = RestoreSet { partitions, ..RestoreSet::default() };
        Self { filter, pending_handles: Vec::new(), visited: HashSet::new(), restore_set }
    }

    pub fn count_files(&self) -> usize {
        self.restore_set.files.len() + self.pending_handles.len()
    }

    /// Moves `pending_handles` to `restore_set` if the filter selects their subtask, and discards them otherwise.
    pub fn finish_subtask(&mut self, operator: &str, subtask: u32) {
        if let Some(filter) = self.filter {
            let directories = filter.select_partitions(operator, subtask, &self.pending_handles);
            if directories.is_empty() {
                return self.pending_handles.clear();
            }
            for directory in directories {
                self.restore_set
                    .partitions
                    .entry(directory)
                    .or_default()
                    .insert((operator.to_owned(), subtask));
            }
            // A file that two subtasks share is listed for both, because either partition needs it.
            self.visited.clear();
        }
        for FileHandle { uri, extent, kind, is_claimed } in self.pending_handles.drain(..) {
            if !self.visited.insert((uri.clone(), extent.range().start)) {
                continue;
            }
            if is_claimed {
                self.restore_set.claimed_file_names.insert(get_file_name(&uri).to_owned());
            }
            let operator = operator.to_owned();
            self.restore_set.files.push(StateFile {
                uri,
                extent,
                kind,
                may_change: false,
                operator,
                subtask,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Subtasks 0 to 2 each have two files of their own, and share the file `shared`.
    fn collect_files(filter: &SubtaskFilter) -> RestoreSet {
        let mut collector = FileCollector::new(Some(filter));
        for subtask in 0..3 {
            for name in [format!("a{subtask}"), format!("b{subtask}"), "shared".to_owned()] {
                let (uri, extent) = (format!("s3://b/1f/{name}"), Extent::Whole(1));
                collector.pending_handles.push(FileHandle {
                    uri,
                    extent,
                    kind: FileKind::Sst,
                    is_claimed: false,
                });
            }
            collector.finish_subtask("ab", subtask);
        }
        collector.restore_set
    }

    fn build_filter(partitions: &[&str], requested_files: &[&str]) -> SubtaskFilter {
        let directories = partitions.iter().map(|name| format!("s3://b/1f/slots/{name}")).collect();
        SubtaskFilter::new(
            "s3://b/1f",
            &directories,
            &requested_files.iter().map(|uri| uri.to_string()).collect(),
        )
    }

    #[test]
    fn requested_file_selects_its_whole_subtask_and_shared_file_is_listed_for_each_subtask() {
        let restore_set = collect_files(&build_filter(&["1", "7"], &["s3://b/savepoint/b2"]));
        let names: Vec<_> = restore_set.files.iter().map(|file| get_file_name(&file.uri)).collect();
        assert_eq!(names, ["a1", "b1", "shared", "a2", "b2", "shared"]);
        let partitions = restore_set.partitions.iter();
        let counts: Vec<_> =
            partitions.map(|(name, subtasks)| (get_file_name(name), subtasks.len())).collect();
        assert_eq!(counts, [("1", 1), ("2.ab", 1), ("7", 0)]);
    }

    #[test]
    fn metadata_is_parsed_again_only_for_other_partitions_or_an_unknown_request() {
        let restore_set = collect_files(&build_filter(&["1"], &["b2"]));
        assert!(build_filter(&["1", "2.ab"], &["a2", "shared"]).is_satisfied_by(&restore_set));
        assert!(!build_filter(&["1", "2.ab"], &["a0"]).is_satisfied_by(&restore_set));
        assert!(!build_filter(&["1"], &[]).is_satisfied_by(&restore_set));
    }
}
