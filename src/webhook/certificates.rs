//! The webhook's certificate: self-signed, shared through a Secret, and renewed before it expires.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use axum_server::tls_rustls::RustlsConfig;
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret},
};
use kube::{Api, Client, Resource, api::PostParams};
use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, KeyPair, date_time_ymd};
use tracing::{info, warn};

const LIFETIME: SignedDuration = SignedDuration::from_hours(365 * 24);
const RENEW_BEFORE: SignedDuration = SignedDuration::from_hours(90 * 24);
/// Also the maximum time for which a re-applied MutatingWebhookConfiguration has no `caBundle`.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);

const CERTIFICATE_FIELD: &str = "tls.crt";
const PRIVATE_KEY_FIELD: &str = "tls.key";
/// Contains the current certificate and the previous one, which is served until the next reload.
const CA_BUNDLE_FIELD: &str = "ca.crt";
const EXPIRY_FIELD: &str = "expiry";

type SecretData = BTreeMap<String, ByteString>;

/// The name that the webhook's Service, Secret and configuration share, and the operator's namespace.
pub struct WebhookIdentity {
    pub name: String,
    pub namespace: String,
}

/// A certificate and its private key, in PEM format.
#[derive(Clone, PartialEq)]
pub struct CertifiedKey {
    certificate: Vec<u8>,
    private_key: Vec<u8>,
}

impl WebhookIdentity {
    pub async fn initialize_tls(&self, client: &Client) -> Result<(RustlsConfig, CertifiedKey)> {
        let certified_key = loop {
            match self.sync_certificate(client, &[]).await {
                // Another operator replica wrote first, so read its result.
                Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 409) =>
                    {}
                certified_key => break certified_key?,
            }
        };
        Ok((
            RustlsConfig::from_pem(certified_key.certificate.clone(), certified_key.private_key.clone())
                .await?,
            certified_key,
        ))
    }

    pub async fn rotate_certificate_forever(
        &self,
        client: &Client,
        tls: &RustlsConfig,
        mut served: CertifiedKey,
    ) -> Result<()> {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            match self.sync_certificate(client, &served.certificate).await {
                Ok(certified_key) if certified_key == served => {}
                Ok(certified_key) => {
                    // Wait until every API server has read the new `caBundle`.
                    tokio::time::sleep(CHECK_INTERVAL).await;
                    served = certified_key.clone();
                    tls.reload_from_pem(certified_key.certificate, certified_key.private_key).await?;
                }
                Err(error) => warn!(error = format!("{error:#}"), "cannot check the webhook's certificate"),
            }
        }
    }

    /// Renews the Secret if needed, updates the webhooks' `caBundle`, and returns the certificate to serve.
    /// `served` is the certificate that this replica serves now.
    async fn sync_certificate(&self, client: &Client, served: &[u8]) -> Result<CertifiedKey> {
        let configurations: Api<MutatingWebhookConfiguration> = Api::all(client.clone());
        let secrets: Api<Secret> = Api::namespaced(client.clone(), &self.namespace);
        let stored = configurations.get(&self.name).await?;
        let mut secret = secrets.get_opt(&self.name).await?.unwrap_or_default();

        let host = format!("{}.{}.svc", self.name, self.namespace);
        let mut current = secret.data.clone().unwrap_or_default();
        // If the Secret was deleted, `served` stays in the CA bundle until the new certificate is loaded.
        current.entry(CERTIFICATE_FIELD.to_owned()).or_insert_with(|| ByteString(served.to_vec()));
        if let Some(renewed) = renew_certificate(&current, &host, Timestamp::now())? {
            secret.data = Some(renewed);
            // With this owner, the Secret is garbage-collected when the chart is uninstalled.
            secret.metadata.owner_references = stored.owner_ref(&()).map(|owner| vec![owner]);
            secret = match secret.metadata.name.replace(self.name.clone()) {
                None => secrets.create(&PostParams::default(), &secret).await?,
                Some(_) => secrets.replace(&self.name, &PostParams::default(), &secret).await?,
            };
            info!("issued a certificate for the webhook");
        }
        let get_field = |key: &str| {
            let value = secret.data.as_ref().and_then(|data| data.get(key));
            value.cloned().with_context(|| format!("Secret {} has no key {key}", self.name))
        };

        let mut updated = stored.clone();
        for webhook in updated.webhooks.iter_mut().flatten() {
            webhook.client_config.ca_bundle = Some(get_field(CA_BUNDLE_FIELD)?);
        }
        if updated != stored {
            configurations.replace(&self.name, &PostParams::default(), &updated).await?;
        }
        Ok(CertifiedKey {
            certificate: get_field(CERTIFICATE_FIELD)?.0,
            private_key: get_field(PRIVATE_KEY_FIELD)?.0,
        })
    }
}

/// Returns new Secret data if `current` is incomplete or expires within `RENEW_BEFORE`.
fn renew_certificate(current: &SecretData, host: &str, now: Timestamp) -> Result<Option<SecretData>> {
    let get_text = |key: &str| current.get(key).and_then(|value| str::from_utf8(&value.0).ok());
    let expiry = get_text(EXPIRY_FIELD).and_then(|expiry| expiry.parse::<Timestamp>().ok());
    let is_complete =
        [CERTIFICATE_FIELD, PRIVATE_KEY_FIELD, CA_BUNDLE_FIELD].iter().all(|key| current.contains_key(*key));
    if is_complete && expiry.is_some_and(|expiry| now + RENEW_BEFORE < expiry) {
        return Ok(None);
    }
    let to_date = |time: Timestamp| {
        let date = time.to_zoned(TimeZone::UTC).date();
        date_time_ymd(date.year().into(), date.month() as u8, date.day() as u8)
    };
    let mut parameters = CertificateParams::new([host.to_owned()])?;
    // Start the validity one day early, to tolerate clock skew.
    parameters.not_before = to_date(now - SignedDuration::from_hours(24));
    parameters.not_after = to_date(now + LIFETIME);
    parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = KeyPair::generate()?;
    let certificate = parameters.self_signed(&key)?.pem();
    let fields = [
        (CA_BUNDLE_FIELD, certificate.clone() + get_text(CERTIFICATE_FIELD).unwrap_or_default()),
        (CERTIFICATE_FIELD, certificate),
        (PRIVATE_KEY_FIELD, key.serialize_pem()),
        (EXPIRY_FIELD, (now + LIFETIME).to_string()),
    ];
    Ok(Some(
        fields.into_iter().map(|(name, text)| (name.to_owned(), ByteString(text.into_bytes()))).collect(),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn certificate_is_renewed_only_near_expiry_and_stays_in_the_ca_bundle() {
        let start: Timestamp = "2027-01-01T00:00:00Z".parse().unwrap();
        let first = renew_certificate(&SecretData::new(), "hook.ns.svc", start).unwrap().unwrap();
        assert_eq!(renew_certificate(&first, "hook.ns.svc", start + LIFETIME / 2).unwrap(), None);

        let second =
            renew_certificate(&first, "hook.ns.svc", start + LIFETIME - RENEW_BEFORE).unwrap().unwrap();
        assert_ne!(second[PRIVATE_KEY_FIELD], first[PRIVATE_KEY_FIELD]);
        assert_eq!(
            second[CA_BUNDLE_FIELD].0,
            [&second[CERTIFICATE_FIELD].0[..], &first[CERTIFICATE_FIELD].0].concat()
        );
    }
}
