//! The operator's page. Its files hold no data, so they need no token; its calls are ordinary RPCs.

use bytes::Bytes;
use http::{HeaderValue, Method, Response, header, request::Parts};
use http_body_util::Full;
use tonic::body::Body;

/// Trusted Types make the browser refuse any string as markup, so callers' text can only be text.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// `None` unless the request is for one of the console's files.
pub fn respond(request: &Parts) -> Option<Response<Body>> {
    if !matches!(request.method, Method::GET | Method::HEAD) {
        return None;
    }
    let (media_type, text) = match request.uri.path().strip_prefix("/console")? {
        "" | "/" => ("text/html; charset=utf-8", include_str!("index.html")),
        "/style.css" => ("text/css; charset=utf-8", include_str!("style.css")),
        "/icon.svg" => ("image/svg+xml", include_str!("icon.svg")),
        "/api.js" => (SCRIPT, include_str!("api.js")),
        "/app.js" => (SCRIPT, include_str!("app.js")),
        "/chart.js" => (SCRIPT, include_str!("chart.js")),
        "/doubts.js" => (SCRIPT, include_str!("doubts.js")),
        "/lookup.js" => (SCRIPT, include_str!("lookup.js")),
        "/resolve.js" => (SCRIPT, include_str!("resolve.js")),
        "/view.js" => (SCRIPT, include_str!("view.js")),
        _ => return None,
    };
    let content = if request.method == Method::HEAD {
        ""
    } else {
        text
    };
    let mut response = Response::new(Body::new(Full::<Bytes>::from(content)));
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    response.headers_mut().extend(headers);
    response
        .headers_mut()
        .insert(header::CONTENT_LENGTH, text.len().into());
    Some(response)
}
