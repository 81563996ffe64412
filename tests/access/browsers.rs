//! A web page must not be able to drive a server that has no auth file.

use crate::support::{
    database::Engine,
    node::{Node, http, json_of},
};

#[tokio::test]
async fn a_web_page_cannot_call_an_open_server() {
    let (node, database) = Node::fresh(Engine::Sqlite).await;
    let url = format!("{}/onceward.v1.IdempotencyService/Begin", node.url);
    let send = async |headers: &[(&str, &str)]| {
        let post = http()
            .post(&url)
            .body(r#"{"id":{"operation":"pay","key":"k"}}"#);
        json_of(
            headers
                .iter()
                .fold(post, |post, &(name, value)| post.header(name, value)),
        )
        .await
        .0
    };
    let json = ("content-type", "application/json");
    for simple in [
        "text/plain",
        "text/plain; application/json",
        "application/x-www-form-urlencoded",
    ] {
        assert_eq!(send(&[("content-type", simple)]).await, 415);
    }
    assert_eq!(send(&[]).await, 415);
    for origin in [
        "https://pages.example",
        "null",
        "http://127.0.0.1:1",
        node.address(),
    ] {
        assert_eq!(send(&[json, ("origin", origin)]).await, 403, "{origin}");
    }
    for host in [
        "pages.example",
        "localhost.pages.example",
        "127.0.0.1.pages.example:80",
    ] {
        assert_eq!(
            send(&[json, ("host", host), ("origin", &format!("http://{host}"))]).await,
            403
        );
    }
    let preflight = http()
        .request(reqwest::Method::OPTIONS, &url)
        .header("origin", "https://pages.example");
    let preflight = preflight.send().await.unwrap();
    assert!(!preflight.status().is_success());
    assert!(
        !preflight
            .headers()
            .contains_key("access-control-allow-origin")
    );
    assert_eq!(database.row_count().await, 0);

    assert_eq!(send(&[json, ("origin", &node.url)]).await, 200);
    for host in ["LOCALHOST:50051", "[::1]:50051"] {
        assert_eq!(send(&[json, ("host", host)]).await, 200);
    }
}
