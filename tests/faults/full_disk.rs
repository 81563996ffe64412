//! SQLite on a disk that fills up.

use std::process::Command;

use crate::support::{api::*, eventually, node::Node};

struct SmallDisk(tempfile::TempDir);

impl SmallDisk {
    fn mount(&self, options: &str) {
        let mount = Command::new("mount")
            .args(["-t", "tmpfs", "-o", options, "tmpfs"])
            .arg(self.0.path())
            .status();
        assert!(mount.unwrap().success());
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        Command::new("umount")
            .arg("--lazy")
            .arg(self.0.path())
            .status()
            .ok();
    }
}

#[tokio::test]
#[ignore = "needs root, to mount a small disk"]
async fn a_full_disk_refuses_writes_and_loses_none() {
    let disk = SmallDisk(tempfile::tempdir().unwrap());
    disk.mount("size=2m");
    let url = format!("sqlite://{}/keys.db", disk.0.path().display());
    let mut node = Node::on(&url).await;
    let response = body(vec![9; 50_000]);
    let mut finished = Vec::new();
    let error = loop {
        let key = TestKey::new(&node.client());
        let cycle = async {
            key.complete(&acquired(key.try_begin(|_| {}).await?), response.clone())
                .await
        };
        match cycle.await {
            Ok(_) => finished.push(key),
            Err(error) => break error,
        }
        assert!(finished.len() < 100, "the disk never filled");
    };
    assert_eq!(error.reason, "STORE_UNAVAILABLE");
    assert!(node.log().contains("disk is full"), "{}", node.log());
    assert!(
        replayed(finished[0].begin().await) == response,
        "replays go on"
    );

    disk.mount("remount,size=16m");
    let writes = async || TestKey::new(&node.client()).try_begin(|_| {}).await.is_ok();
    eventually("writes work again", writes).await;
    node.kill().await;
    let node = Node::on(&url).await;
    for key in finished {
        assert!(replayed(key.via(&node.client()).begin().await) == response);
    }

    drop(node);
    eventually("the disk turns read-only", async || {
        let remount = Command::new("mount")
            .args(["-o", "remount,ro"])
            .arg(disk.0.path())
            .output();
        remount.unwrap().status.success()
    })
    .await;
    let complaint = crate::support::node::complaint(&mut crate::support::node::serve(&url)).await;
    assert!(complaint.contains("keys.db"), "{complaint}");
}
