//! Building a client sends no request, so this test contacts no metadata service even if the credentials
//! check is broken.
#![cfg(test)]

use std::{env, process::Command};

use statestore::store::Stores;

#[test]
fn client_is_not_built_without_credentials() {
    if env::var_os("BARE").is_none() {
        // Runs this test again in a child process with an empty environment.
        let exit_status = Command::new(env::current_exe().unwrap()).env_clear().env("BARE", "").status();
        return assert!(exit_status.unwrap().success());
    }
    for (location, variable) in [
        ("s3://state/a", "AWS_ACCESS_KEY_ID"),
        ("gs://state/a", "GOOGLE_SERVICE_ACCOUNT_KEY"),
        ("wasbs://state@a.blob.core.windows.net/a", "AZURE_STORAGE_ACCOUNT_KEY"),
    ] {
        let error = Stores::default().get_object_store(&location.parse().unwrap()).unwrap_err().to_string();
        assert!(error.starts_with("no ") && error.contains(variable), "{error}");
    }
}
