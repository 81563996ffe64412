//! Reads a database server's URL, without ever quoting it.

use std::fmt::Display;

use url::{Position, Url};

use super::{Result, StoreError};

const ESCAPE: &str = "percent-encode any / ? # or @ in the password";

/// Drivers skip a parameter that they don't know, and a misspelt one must not turn TLS off.
pub fn parse(url: &str, parameters: &[&str]) -> Result<Url> {
    let url = Url::parse(url)
        .map_err(|error| invalid(format!("{error}; check the port, and {ESCAPE}")))?;
    // What comes before a later @ may be the rest of the password, and drivers quote parameters.
    if url.fragment().is_some() || url[Position::BeforePath..].contains('@') {
        return Err(invalid(format!("{ESCAPE}, and any @ after the host")));
    }
    let mut names = url.query_pairs().map(|(name, _)| name);
    if names.any(|name| !parameters.contains(&name.as_ref())) {
        let known = parameters.join(", ");
        return Err(invalid(format!("it has a parameter other than {known}")));
    }
    Ok(url)
}

pub fn invalid(cause: impl Display) -> StoreError {
    StoreError::Misconfigured(format!("the database URL is not valid: {cause}"))
}
