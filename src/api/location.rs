//! The grammar of a location, `SCHEME://AUTHORITY/PATH`, for both `store::Location` and the CRDs' validation.
//!
//! A custom resource accepts less than the parser, which also reads the URIs that engines write: for example,
//! only the parser accepts `?` or `#` in a path.

use kube::core::Rule;

use self::StoreKind::{Azure, Gcs, Hdfs, Local, S3};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StoreKind {
    S3,
    Gcs,
    Azure,
    Hdfs,
    Local,
}

/// The syntax that a group of schemes shares.
struct Syntax {
    schemes: &'static [(&'static str, StoreKind)],
    /// The text after `SCHEME://`, for error messages.
    usage: &'static str,
    /// The parser's check of the authority.
    is_valid_authority: fn(&str) -> bool,
    /// The regular expression for a location in a custom resource, up to the optional part of its path.
    resource_pattern: &'static str,
}

const FILE_SCHEME: &str = "file";

static SYNTAXES: [Syntax; 4] = [
    Syntax {
        schemes: &[("s3", S3), ("s3a", S3), ("s3p", S3), ("gs", Gcs)],
        usage: "BUCKET/PATH",
        is_valid_authority: is_name,
        resource_pattern: "(s3[ap]?|gs)://[A-Za-z0-9][A-Za-z0-9._-]*",
    },
    Syntax {
        schemes: &[("abfs", Azure), ("abfss", Azure), ("wasb", Azure), ("wasbs", Azure)],
        usage: "CONTAINER@HOST/PATH",
        is_valid_authority: |authority| {
            authority.split_once('@').is_some_and(|(container, host)| is_name(container) && is_name(host))
        },
        resource_pattern: "(abfss?|wasbs?)://[a-z0-9-]+@[a-z0-9.-]+",
    },
    Syntax {
        schemes: &[("hdfs", Hdfs)],
        usage: "HOST:PORT/PATH",
        is_valid_authority: |authority| {
            let (host, port) = authority.split_once(':').unwrap_or((authority, "0"));
            is_name(host) && port.parse::<u16>().is_ok()
        },
        resource_pattern: "hdfs://[A-Za-z0-9._-]+(:[0-9]{1,5})?",
    },
    Syntax {
        schemes: &[(FILE_SCHEME, Local)],
        usage: "/PATH",
        is_valid_authority: str::is_empty,
        resource_pattern: "file:(//)?/[^/?#]+",
    },
];

fn list_schemes() -> impl Iterator<Item = (&'static str, StoreKind, &'static Syntax)> {
    SYNTAXES
        .iter()
        .flat_map(|syntax| syntax.schemes.iter().map(move |&(scheme, kind)| (scheme, kind, syntax)))
}

/// Whether `text` is a valid name of a bucket, a container or a host.
fn is_name(text: &str) -> bool {
    !text.is_empty()
        && text.chars().all(|character| character.is_ascii_alphanumeric() || ".-_".contains(character))
}

fn format_scheme_list() -> String {
    list_schemes().map(|(scheme, ..)| scheme).collect::<Vec<_>>().join(", ")
}

/// No message contains the URI, which may hold credentials.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LocationError {
    #[error("unsupported scheme {0}; use {schemes} or a local path", schemes = format_scheme_list())]
    UnsupportedScheme(String),
    #[error("invalid location: expected {scheme}://{usage}; credentials go in environment variables")]
    InvalidSyntax { scheme: String, usage: &'static str },
}

#[derive(Debug, PartialEq)]
pub struct LocationParts<'a> {
    pub kind: StoreKind,
    pub scheme: &'a str,
    /// A bucket, `CONTAINER@HOST` or an HDFS name node. Empty for a local path.
    pub authority: &'a str,
    pub path: &'a str,
}

/// Splits `uri` into its parts. A `uri` without a scheme must be an absolute local path.
pub fn split_location(uri: &str) -> Result<LocationParts<'_>, LocationError> {
    let (scheme, rest) = uri.split_once(':').unwrap_or((FILE_SCHEME, uri));
    let (_, kind, syntax) = list_schemes()
        .find(|(known_scheme, ..)| *known_scheme == scheme)
        .ok_or_else(|| LocationError::UnsupportedScheme(scheme.to_owned()))?;
    let (authority, path) = match (kind, rest.strip_prefix("//")) {
        (Local, after_slashes) => ("", after_slashes.unwrap_or(rest)),
        (_, Some(after_slashes)) => after_slashes.split_once('/').unwrap_or((after_slashes, "")),
        (_, None) => ("", ""),
    };
    if !(syntax.is_valid_authority)(authority) || kind == Local && !path.starts_with('/') {
        return Err(LocationError::InvalidSyntax { scheme: scheme.to_owned(), usage: syntax.usage });
    }
    Ok(LocationParts { kind, scheme, authority, path })
}

/// Returns the CEL rule for a location field of a custom resource.
pub(super) fn build_location_rule() -> Rule {
    let stores = SYNTAXES.each_ref().map(|syntax| syntax.resource_pattern).join("|");
    Rule::new(format!("self.matches('^({stores})(/[^/?#]+)*/?$') && !self.matches('/[.][.]?(/|$)|[[:cntrl:]]')")).message(
        "must be s3://BUCKET/PATH (or s3a, s3p, gs), abfss://CONTAINER@HOST/PATH (or abfs, wasbs), hdfs://HOST/PATH or \
         file:///PATH, without credentials, a query, or empty, . or .. segments",
    )
}

#[cfg(test)]
mod tests {
    use kube::core::cel::Validator;
    use serde_json::json;

    use super::*;

    fn is_accepted_by_rule(uri: &str) -> bool {
        let schema =
            json!({"type": "string", "x-kubernetes-validations": [{"rule": build_location_rule().rule}]});
        Validator::new().validate(&schema, &json!(uri), None).is_ok()
    }

    fn assert_acceptance(uris: &[&str], by_parser: bool, by_rule: bool) {
        for uri in uris {
            assert_eq!(
                (split_location(uri).is_ok(), is_accepted_by_rule(uri)),
                (by_parser, by_rule),
                "{uri}"
            );
        }
    }

    #[test]
    fn parser_and_rule_accept_every_scheme() {
        for (scheme, _, syntax) in list_schemes() {
            let example = syntax.usage.replace("PORT", "8020").to_lowercase();
            assert_acceptance(&[&format!("{scheme}://{example}")], true, true);
        }
        assert_acceptance(&["s3://b", "s3a://b/p/", "s3p://B_1.c/p/q", "gs://b/p"], true, true);
        assert_acceptance(&["abfs://c@h", "abfss://c@a.b/p", "wasb://c@h/p", "wasbs://c-1@h/p"], true, true);
        assert_acceptance(&["hdfs://n/p", "hdfs://n:8020/p", "file:/p", "file:///p/q"], true, true);
    }

    #[test]
    fn parser_and_rule_reject_unknown_schemes_and_invalid_authorities() {
        assert_acceptance(&["s3n://b/p", "S3://b", "s3:/b", "s3://", "s3://key:secret@b", "p"], false, false);
        assert_acceptance(&["abfs://h/p", "hdfs://n:x/p", "hdfs:///p", "file://h/p", "file:p"], false, false);
    }

    #[test]
    fn rule_rejects_unusual_locations_that_the_parser_accepts() {
        assert_acceptance(&["/p", "file:/", "s3://_b/p", "s3://b/p?q", "abfs://C@h/p"], true, false);
    }
}
