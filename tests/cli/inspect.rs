//! `lookup`, `list`, `stats` and `completions`.

use super::{Ran, Shell, put_in_doubt};
use crate::support::{
    api::{TestKey, body},
    database::{Database, Engine},
    node::{Node, onceward, serve, stdout},
};

#[tokio::test]
async fn lookup_succeeds_only_for_a_key_that_exists() {
    let shell = Shell::new().await;
    shell
        .key("acme", "pay", "k")
        .finish(body("receipt 7"))
        .await;
    let lookup = "lookup --operation pay --key k";
    assert_eq!(
        shell.run(&format!("{lookup} --json")).await.exits(3).out,
        ""
    );
    let found = shell.run(&format!("{lookup} --tenant acme")).await;
    found.exits(0).says("completed").says("receipt 7");
}

#[tokio::test]
async fn list_applies_every_filter() {
    let shell = Shell::new().await;
    put_in_doubt(&shell.key("acme", "pay", "a"), "web-1", "").await;
    put_in_doubt(&shell.key("bolt", "ship", "b"), "web-2", "").await;
    shell.key("acme", "ship", "c").finish(body("")).await;
    for (filter, expected) in [
        ("--created-after 1day", "abc"),
        ("--state in-doubt", "ab"),
        ("--state IN_DOUBT --tenant acme", "a"),
        ("--operation ship", "bc"),
        ("--label host=web-2", "b"),
        ("--created-before 1day", ""),
        ("--created-after 2999-01-01T00:00:00+01:00", ""),
        ("--namespace other", ""),
    ] {
        let records = shell
            .run(&format!("list --json {filter}"))
            .await
            .exits(0)
            .json();
        let mut keys: Vec<_> = records
            .iter()
            .map(|r| r["id"]["key"].as_str().unwrap())
            .collect();
        keys.sort_unstable();
        assert_eq!(keys.concat(), expected, "{filter}");
    }
    let cut = shell
        .run("list --limit 2")
        .await
        .exits(0)
        .says("more than these 2");
    assert_eq!(cut.out.lines().count(), 3);
    assert_eq!(shell.run("list --limit 3").await.exits(0).err, "");
}

#[tokio::test]
async fn callers_text_cannot_drive_the_terminal() {
    let shell = Shell::new().await;
    let text = "\x1b[2J\u{9b}1m\r\n\u{202e}é";
    put_in_doubt(&shell.key("", "pay", "k"), text, text).await;
    shell.key("", "pay", "done").finish(body(text)).await;
    for line in [
        "list",
        "list --json",
        "lookup --operation pay --key k",
        "lookup --operation pay --key done",
        "begin --operation pay --key k",
    ] {
        let ran = shell.run(line).await.says(r"\u001b[2J\u009b1m\r\n\u202eé");
        assert!(!(ran.out + &ran.err).contains(['\x1b', '\u{9b}', '\r', '\u{202e}']));
    }
    let record = shell
        .run("lookup --operation pay --key k --json")
        .await
        .json();
    assert_eq!(record[0]["reason"], text);
}

#[tokio::test]
async fn stats_show_only_what_the_token_is_granted() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("auth.toml");
    let token = async |name: &str, namespace: &str| {
        let mut create = onceward();
        create.args([
            "token",
            "create",
            "--admin",
            "--name",
            name,
            "--namespace",
            namespace,
        ]);
        stdout(create.arg("--auth-file").arg(&file)).await
    };
    let (root, narrow) = (token("root", "*").await, token("narrow", "a").await);
    let _database = Database::new(Engine::Sqlite).await;
    let node = Node::start(serve(&_database.url).arg("--auth-file").arg(&file)).await;
    let client = node.builder().token(&root).build().unwrap();
    put_in_doubt(&TestKey::named(&client, "a", "", "pay", "k"), "", "").await;
    let running = TestKey::named(&client, "b", "", "pay", "k");
    running.acquire().await;
    running.begin().await;

    let shell = Shell { node, _database };
    let run =
        async |token: &str, line| Ran::of(shell.command(line).env("ONCEWARD_TOKEN", token)).await;
    for (token, line, namespaces, misses, in_progress) in [
        (&root, "stats --json", 2, 2, 1),
        (&root, "stats --json --namespace b", 1, 1, 1),
        (&narrow, "stats --json", 1, 1, 0),
    ] {
        let stats = &run(token, line).await.exits(0).json()[0];
        assert_eq!(stats["namespaces"].as_array().unwrap().len(), namespaces);
        assert_eq!(stats["beginCounts"]["miss"], misses);
        assert_eq!(stats["beginCounts"]["in_progress"], in_progress);
    }
    let table = run(&narrow, "stats").await.exits(0).out;
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row[..3], ["a", "0", "1"]);
    shell.run("stats").await.exits(1).says("ONCEWARD_TOKEN");
}

#[tokio::test]
async fn completions_know_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = stdout(onceward().args(["completions", shell])).await;
        assert!(script.contains("dry-run"), "{shell}");
    }
}
