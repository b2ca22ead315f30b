//! The address of an object or a directory. The only I/O is the resolution of a relative path.

use std::{fmt, str::FromStr};

use anyhow::{Context, Result};
use object_store::path::{Path, PathPart};

use crate::api::location::{LocationParts, StoreKind, split_location};

/// Like a Hadoop path, and unlike a URL, a location is not percent-encoded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub kind: StoreKind,
    scheme: String,
    /// A bucket, `CONTAINER@HOST` or an HDFS name node. Empty for a local path.
    pub(super) authority: String,
    pub path: Path,
}

impl Location {
    /// Parses a command-line argument: a URI, or a local path that may be relative.
    pub fn from_argument(text: &str) -> Result<Self> {
        if text.contains("://") || text.starts_with("file:") {
            return text.parse();
        }
        let path = std::fs::canonicalize(text).or_else(|_| std::path::absolute(text));
        let path = path.with_context(|| format!("cannot read {text}"))?;
        format!("file:{}", path.to_str().context("the path is not valid UTF-8")?).parse()
    }

    /// Appends the single segment `name`, which is encoded as in a listing.
    pub fn child(&self, name: &str) -> Self {
        let name = PathPart::parse(name).unwrap_or_else(|_| name.into());
        Self { path: self.path.clone().join(name), ..self.clone() }
    }

    /// Appends each segment of `path`. `.` and `..` are escaped, so the result is always within this directory.
    pub fn join_path(&self, path: &str) -> Self {
        path.split('/')
            .filter(|name| !name.is_empty())
            .fold(self.clone(), |directory, name| directory.child(name))
    }

    pub fn parent(&self) -> Self {
        Self { path: self.path.parent().unwrap_or_default(), ..self.clone() }
    }

    pub fn is_local(&self) -> bool {
        self.kind == StoreKind::Local
    }

    /// Returns a key that is equal for all schemes and hosts of one store.
    pub(super) fn get_store_key(&self) -> (StoreKind, String) {
        match self.kind {
            StoreKind::Azure => (self.kind, self.authority.replace(".dfs.", ".blob.")),
            _ => (self.kind, self.authority.clone()),
        }
    }

    pub fn shares_store_with(&self, other: &Self) -> bool {
        self.get_store_key() == other.get_store_key()
    }

    /// Whether `other` is this directory or is below it.
    pub fn contains(&self, other: &Self) -> bool {
        self.shares_store_with(other) && other.path.prefix_matches(&self.path)
    }

    /// Returns the path of `uri` relative to this directory, or `None` if `uri` is invalid or outside it.
    pub fn get_relative_path(&self, uri: &str) -> Option<String> {
        let other = uri.parse().ok().filter(|other| self.contains(other))?;
        Some(strip_directory(&self.path, &other.path))
    }
}

/// Returns `path` relative to its ancestor `directory`.
pub(super) fn strip_directory(directory: &Path, path: &Path) -> String {
    path.as_ref().strip_prefix(directory.as_ref()).unwrap_or_default().trim_start_matches('/').to_owned()
}

impl FromStr for Location {
    type Err = anyhow::Error;

    fn from_str(uri: &str) -> Result<Self> {
        let LocationParts { kind, scheme, authority, path } = split_location(uri)?;
        let path = Path::parse(path.trim_end_matches('/'))
            .with_context(|| format!("{uri} is not a valid location"))?;
        Ok(Self { kind, scheme: scheme.to_owned(), authority: authority.to_owned(), path })
    }
}

/// Matches Flink's format, because the hook derives cache keys from that string.
impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.kind {
            StoreKind::Local => write!(formatter, "file:/{}", self.path),
            _ if self.path.is_root() => write!(formatter, "{}://{}", self.scheme, self.authority),
            _ => write!(formatter, "{}://{}/{}", self.scheme, self.authority, self.path),
        }
    }
}

/// Makes a `uri` that an engine reported safe to print. Except in Azure, the text before an `@` may be a credential.
pub fn strip_credentials(uri: &str) -> &str {
    match uri.parse() {
        Ok(Location { kind: StoreKind::Azure, .. }) => uri,
        _ => uri.rsplit('@').next().unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_location(uri: &str) -> Location {
        uri.parse().unwrap()
    }

    #[test]
    fn display_matches_flink_format() {
        for (input, expected) in [
            ("s3a://state/orders/", "s3a://state/orders"),
            ("s3://state/", "s3://state"),
            ("file:///data/a b/50%", "file:/data/a b/50%"),
            ("abfss://state@shop.dfs.core.windows.net/a/", "abfss://state@shop.dfs.core.windows.net/a"),
            ("hdfs://names:8020/a", "hdfs://names:8020/a"),
            ("/data/x", "file:/data/x"),
        ] {
            assert_eq!(parse_location(input).to_string(), expected);
        }
    }

    #[test]
    fn contains_compares_whole_segments_across_s3_schemes() {
        let directory = parse_location("s3://state/orders");
        assert!(directory.contains(&parse_location("s3p://state/orders/1f")));
        assert!(!directory.contains(&parse_location("s3://state/orders-eu/1f")));
        assert!(!directory.contains(&parse_location("s3://other/orders/1f")));
        assert!(!directory.contains(&parse_location("gs://state/orders/1f")));
        assert!(!directory.contains(&parse_location("file:/orders/1f")));
    }

    #[test]
    fn credentials_are_rejected_and_omitted_from_the_error() {
        let error = "s3://key:hunter2@state/orders".parse::<Location>().unwrap_err();
        assert!(!format!("{error:#}").contains("hunter2"));
    }

    #[test]
    fn azure_dfs_and_blob_hosts_are_one_store() {
        let directory = parse_location("abfss://state@shop.dfs.core.windows.net/orders");
        assert_eq!(
            directory.get_relative_path("wasbs://state@shop.blob.core.windows.net/orders/1/2").unwrap(),
            "1/2"
        );
        assert_eq!(directory.get_relative_path("wasbs://state@other.blob.core.windows.net/orders/1"), None);
    }

    #[test]
    fn joined_path_cannot_escape_the_directory() {
        let directory = parse_location("file:/data/a");
        assert_eq!(directory.join_path("/../../b").to_string(), "file:/data/a/%2E%2E/%2E%2E/b");
    }
}
