//! The listener's TLS, rebuilt whenever its certificate, key or client CA changes.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use metrics::Gauge;
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

use super::Config;
use crate::reload::{self, Reloading};

pub async fn load(
    config: &Config,
    broken: impl FnOnce() -> Gauge,
) -> Result<Option<Reloading<ServerConfig>>> {
    let paths = [&config.tls_cert, &config.tls_key, &config.tls_client_ca];
    let paths: Vec<PathBuf> = paths.into_iter().flatten().cloned().collect();
    if paths.is_empty() {
        return Ok(None);
    }
    reload::watch("the TLS configuration", paths, broken(), build)
        .await
        .map(Some)
}

fn build(files: &[Vec<u8>]) -> Result<ServerConfig> {
    let chain = certificates(&files[0]).context("--tls-cert is not valid")?;
    // The parser's own errors can quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(&files[1])
        .map_err(|_| anyhow!("--tls-key holds no unencrypted PEM private key"))?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = match files.get(2) {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(pem) => {
            let roots = Arc::new(roots(pem).context("--tls-client-ca is not valid")?);
            WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?
        }
    };
    let mut tls = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)
        .context("--tls-key does not go with --tls-cert")?;
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(tls)
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let found = found.unwrap_or_default();
    ensure!(!found.is_empty(), "it holds no PEM certificate");
    Ok(found)
}

fn roots(pem: &[u8]) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(pem)? {
        roots.add(certificate)?;
    }
    Ok(roots)
}
