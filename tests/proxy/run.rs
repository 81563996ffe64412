use std::process::{Output, Stdio};

use futures_util::future::join_all;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use onceward::proto::KeyState;
use tempfile::TempDir;
use tokio::{
    process::{Child, Command},
    time::timeout,
};

use crate::{
    client::{becomes, record},
    support::{
        PATIENCE,
        database::{Database, Engine},
        eventually,
        node::{Node, onceward, output, stdout},
    },
};

/// Ends by itself once the test's folder is gone.
const HOLD: &str = "echo >>runs; while [ -e runs ] && [ ! -e go ]; do sleep 0.05; done";

struct Shell {
    server: Node,
    folder: TempDir,
    _database: Database,
}

impl Shell {
    async fn new() -> Self {
        let (server, _database) = Node::fresh(Engine::Sqlite).await;
        Self {
            server,
            folder: TempDir::new().unwrap(),
            _database,
        }
    }

    fn onceward(&self, subcommand: &str, key: &str) -> Command {
        let mut command = onceward();
        command.args([subcommand, "--operation=o", "--key", key]);
        command
            .env("ONCEWARD_URL", &self.server.url)
            .current_dir(&self.folder);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn command(&self, key: &str, flags: &[&str], script: &str) -> Command {
        let mut command = self.onceward("run", key);
        command.args(flags).args(["--", "sh", "-c", script]);
        command
    }

    async fn run(&self, key: &str, flags: &[&str], script: &str) -> (i32, String, String) {
        parts(output(&mut self.command(key, flags, script)).await)
    }

    async fn hold(&self, mut command: Command) -> Child {
        let before = self.runs();
        let child = command.spawn().unwrap();
        eventually("the command runs", async || self.runs() > before).await;
        child
    }

    fn runs(&self) -> usize {
        std::fs::read(self.folder.path().join("runs")).map_or(0, |lines| lines.len())
    }

    fn let_go(&self) {
        std::fs::write(self.folder.path().join("go"), "").unwrap();
    }
}

fn parts(output: Output) -> (i32, String, String) {
    let text = |bytes: Vec<u8>| bytes.into_iter().map(char::from).collect();
    (
        output.status.code().unwrap_or(-1),
        text(output.stdout),
        text(output.stderr),
    )
}

async fn end(child: Child) -> (i32, String, String) {
    parts(
        timeout(PATIENCE, child.wait_with_output())
            .await
            .unwrap()
            .unwrap(),
    )
}

fn signal(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id().unwrap() as i32), signal).unwrap();
}

#[tokio::test]
async fn fifty_concurrent_calls_run_once_and_all_print_the_output() {
    let shell = Shell::new().await;
    let script = format!(r"{HOLD}; printf 'a\377\000'; printf warning >&2; printf b");
    let calls = (0..50).map(|_| shell.command("k", &["--wait=2m"], &script).spawn().unwrap());
    let calls: Vec<_> = calls.collect();
    shell
        .server
        .metric_reaches("onceward_waiters", &[], 49.0)
        .await;
    shell.let_go();
    for ended in join_all(calls.into_iter().map(end)).await {
        assert_eq!(ended, (0, "a\u{ff}\0b".into(), "warning".into()));
    }
    assert_eq!(shell.runs(), 1);
}

#[tokio::test]
async fn each_refusal_has_its_code_and_its_message() {
    let shell = Shell::new().await;
    let mut holder = shell.hold(shell.command("k", &["--lease=1s"], HOLD)).await;
    let conflict = shell.run("k", &[], "true").await;
    assert!(
        conflict.0 == 76 && conflict.2.contains("different command"),
        "{conflict:?}"
    );
    holder.kill().await.unwrap();
    becomes(&shell.server.client(), "o", "k", KeyState::InDoubt).await;
    let doubt = shell.run("k", &[], HOLD).await;
    assert!(doubt.0 == 77 && doubt.2.contains("--rerun"), "{doubt:?}");

    let holder = shell
        .hold(shell.command("k", &["--rerun", "--lease=1h"], HOLD))
        .await;
    let busy = shell.run("k", &[], HOLD).await;
    assert!(busy.0 == 75 && busy.2.contains("--wait"), "{busy:?}");
    shell.let_go();
    assert_eq!(end(holder).await.0, 0);
    assert_eq!(shell.run("k", &["--key-only"], "exit 9").await.0, 0);
    assert_eq!(shell.run(&"k".repeat(256), &[], HOLD).await.0, 69);
    assert_eq!(shell.runs(), 2);
}

#[tokio::test]
async fn a_failure_is_in_doubt_unless_the_caller_said_otherwise() {
    let shell = Shell::new().await;
    let script = "echo $ONCEWARD_ATTEMPT_NUMBER; exit 3";
    for (flag, second) in [
        ("--final-codes=4", (77, "")),
        ("--final-codes=2,3", (3, "1\n")),
        ("--retryable-codes=3", (3, "2\n")),
        ("--rerun", (3, "2\n")),
    ] {
        for expected in [(3, "1\n"), second] {
            let (code, printed, _) = shell.run(flag.trim_matches('-'), &[flag], script).await;
            assert_eq!((code, printed.as_str()), expected, "{flag}");
        }
    }
    for _ in 0..2 {
        let missing = output(shell.onceward("run", "missing").args(["--", "./missing"])).await;
        assert_eq!(missing.status.code(), Some(127));
    }
}

#[tokio::test]
async fn signals_reach_the_command_and_an_interrupted_one_is_never_a_success() {
    let shell = Shell::new().await;
    for (key, trap, printed) in [
        ("dies", "", ""),
        ("tidies", "trap 'echo bye; exit 0' TERM;", "bye\n"),
    ] {
        let holder = shell
            .hold(shell.command(key, &[], &format!("{trap} {HOLD}")))
            .await;
        signal(&holder, Signal::SIGTERM);
        let (code, output, _) = end(holder).await;
        assert_eq!((code, output.as_str()), (143, printed));
        assert_eq!(
            record(&shell.server.client(), "o", key).await.state(),
            KeyState::InDoubt
        );
    }
    let script = format!("trap 'touch go' USR1; {HOLD}");
    let holder = shell.hold(shell.command("usr1", &[], &script)).await;
    signal(&holder, Signal::SIGUSR1);
    assert_eq!(end(holder).await.0, 0);
}

#[tokio::test]
async fn nohup_still_protects_the_command() {
    let shell = Shell::new().await;
    let mut command = Command::new("nohup");
    command.args([
        env!("CARGO_BIN_EXE_onceward"),
        "run",
        "--operation=o",
        "--key=k",
        "--url",
    ]);
    command.args([
        &shell.server.url,
        "--",
        "sh",
        "-c",
        "kill -HUP $$ $PPID; echo survived",
    ]);
    assert_eq!(stdout(command.stdin(Stdio::null())).await, "survived");
}

#[tokio::test]
async fn a_lost_lease_stops_the_command() {
    let shell = Shell::new().await;
    let holder = shell
        .hold(shell.command("k", &["--lease=600ms"], HOLD))
        .await;
    eventually("an operator takes the key", async || {
        let mut resolve = shell.onceward("resolve", "k");
        output(resolve.args(["--as=released", "--force"]))
            .await
            .status
            .success()
    })
    .await;
    let lost = end(holder).await;
    assert!(lost.0 == 75 && lost.2.contains("lease is lost"), "{lost:?}");
}

#[tokio::test]
async fn output_that_was_not_stored_never_replays_as_empty() {
    let shell = Shell::new().await;
    let script = "echo >>runs; head -c 3000000 /dev/zero";
    let (code, printed, _) = shell.run("large", &[], script).await;
    assert_eq!((code, printed.len()), (0, 3_000_000));
    assert_eq!(shell.run("large", &[], script).await.0, 78);
    assert_eq!(
        shell.run("large", &["--no-store-output"], script).await.0,
        0
    );
    assert_eq!(shell.runs(), 1);

    assert_eq!(
        shell
            .run("secret", &["--no-store-output"], "echo secret")
            .await
            .1,
        "secret\n"
    );
    let stored = record(&shell.server.client(), "o", "secret")
        .await
        .response
        .unwrap();
    assert!(stored.body_omitted && stored.body.is_empty());
}

#[tokio::test]
async fn a_daemon_or_a_full_disk_does_not_lose_the_result() {
    let shell = Shell::new().await;
    let script = format!("({HOLD}) & echo started");
    let mut command = shell.command("k", &[], &script);
    let full = command.stdout(std::fs::File::create("/dev/full").unwrap());
    assert_eq!(end(full.spawn().unwrap()).await.0, 74);
    assert_eq!(
        shell.run("k", &[], &script).await,
        (0, "started\n".into(), String::new())
    );
}
