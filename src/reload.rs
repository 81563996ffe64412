//! A value built from files, and built again when their contents change.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use metrics::Gauge;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub type Reloading<T> = Arc<ArcSwap<T>>;

/// Builds the value now, and keeps it fresh until it is dropped. `broken` is 1 while the files
/// can't be used and the last good value stays in force.
///
/// It compares contents, because file events miss the link that Kubernetes swaps in a Secret.
pub async fn watch<T: Send + Sync + 'static>(
    what: &'static str,
    paths: Vec<PathBuf>,
    broken: Gauge,
    build: impl Fn(&[Vec<u8>]) -> Result<T> + Send + 'static,
) -> Result<Reloading<T>> {
    let contents = read(&paths).await?;
    let value = Arc::new(ArcSwap::from_pointee(build(&contents)?));
    let weak = Arc::downgrade(&value);
    let mut seen = Some(contents);
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let Some(value) = weak.upgrade() else { return };
            let contents = read(&paths).await;
            if contents.as_ref().ok() == seen.as_ref() {
                continue;
            }
            seen = contents.as_ref().ok().cloned();
            match contents.and_then(|contents| build(&contents)) {
                Ok(fresh) => {
                    value.store(Arc::new(fresh));
                    broken.set(0);
                    tracing::info!("reloaded {what}");
                }
                Err(error) => {
                    broken.set(1);
                    tracing::error!(
                        "cannot reload {what}, so the old one stays in force: {error:#}"
                    );
                }
            }
        }
    });
    Ok(value)
}

async fn read(paths: &[PathBuf]) -> Result<Vec<Vec<u8>>> {
    let mut contents = Vec::new();
    for path in paths {
        let content = tokio::fs::read(path).await;
        contents.push(content.with_context(|| format!("cannot read {}", path.display()))?);
    }
    Ok(contents)
}
