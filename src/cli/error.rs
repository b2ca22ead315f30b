//! The errors of commands, and their exit codes.

use std::{io, process::ExitCode};

use crate::{api::names::PERMANENT_ERROR_EXIT_CODE, archive::ArchiveError};

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error(transparent)]
    Archive(#[from] ArchiveError),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl CommandError {
    /// Whether the reader of standard output, such as `head`, has closed the pipe.
    pub fn is_broken_pipe(&self) -> bool {
        let Self::Other(error) = self else { return false };
        error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    }

    /// The operator does not retry an archive Job that exits with `PERMANENT_ERROR_EXIT_CODE`.
    pub fn to_exit_code(&self) -> ExitCode {
        match self {
            Self::Archive(ArchiveError::Permanent(_)) => PERMANENT_ERROR_EXIT_CODE.into(),
            Self::Archive(ArchiveError::NotFound(_) | ArchiveError::Transient(_)) | Self::Other(_) => {
                ExitCode::FAILURE
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;
    use crate::store::StoreError;

    #[test]
    fn only_permanent_archive_error_exits_with_code_3() {
        let permanent = CommandError::from(ArchiveError::Permanent(anyhow!("b").context("a")));
        assert_eq!(
            (permanent.to_exit_code(), format!("{permanent:#}")),
            (ExitCode::from(3), "a: b".to_owned())
        );
        for error in [StoreError::new_not_found("a"), StoreError::Other(anyhow!("a"))] {
            assert_eq!(CommandError::from(ArchiveError::from(error)).to_exit_code(), ExitCode::FAILURE);
        }
    }
}
