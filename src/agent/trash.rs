//! Deletes directory trees in two steps: an immediate rename, and the slow recursive deletion later.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use cap_std::{
    ambient_authority,
    fs::{Dir, DirEntry},
};
use jiff::Timestamp;

pub struct Trash {
    path: PathBuf,
    /// Together with `entry_count`, gives entry names that no earlier run of the agent has used.
    started_at: Timestamp,
    entry_count: AtomicU64,
}

impl Trash {
    pub fn new(path: PathBuf) -> Self {
        Self { path, started_at: Timestamp::now(), entry_count: AtomicU64::new(0) }
    }

    /// Renames `path`, which is relative to `parent`, into the trash.
    pub fn move_to_trash(&self, parent: &Dir, path: &Path) -> io::Result<()> {
        let name = format!("{}-{}", self.started_at.as_nanosecond(), self.entry_count.fetch_add(1, Relaxed));
        parent.rename(path, &self.open_directory()?, name)
    }

    /// Moves subdirectories to the top level instead of recursing, so that no nesting can overflow the stack.
    pub fn delete_contents(&self) -> io::Result<()> {
        let trash = self.open_directory()?;
        loop {
            let (mut pass_result, mut has_deleted) = (Ok(()), false);
            for entry in trash.entries()? {
                let result = entry.and_then(|entry| self.delete_entry(&entry));
                has_deleted |= result.is_ok();
                pass_result = pass_result.and(result);
            }
            if !has_deleted {
                return pass_result;
            }
        }
    }

    fn delete_entry(&self, entry: &DirEntry) -> io::Result<()> {
        if !entry.file_type()?.is_dir() {
            return entry.remove_file();
        }
        let directory = entry.open_dir()?;
        for child in directory.entries()? {
            let child = child?;
            if child.file_type()?.is_dir() {
                self.move_to_trash(&directory, child.file_name().as_ref())?;
            } else {
                child.remove_file()?;
            }
        }
        entry.remove_dir()
    }

    fn open_directory(&self) -> io::Result<Dir> {
        fs::create_dir_all(&self.path)?;
        Dir::open_ambient_dir(&self.path, ambient_authority())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tree_deeper_than_the_path_length_limit_is_deleted() {
        let disk = tempfile::tempdir().unwrap();
        let root = Dir::open_ambient_dir(disk.path(), ambient_authority()).unwrap();
        let mut directory = root.try_clone().unwrap();
        for _ in 0..5000 {
            directory.create_dir("deep").unwrap();
            directory = directory.open_dir("deep").unwrap();
            directory.write("file", "").unwrap();
        }
        let trash = Trash::new(disk.path().join("trash"));
        trash.move_to_trash(&root, "deep".as_ref()).unwrap();
        trash.delete_contents().unwrap();
        assert!(!root.exists("deep") && root.read_dir("trash").unwrap().count() == 0);
    }
}
