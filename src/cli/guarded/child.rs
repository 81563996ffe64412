//! Watches a running command: copies its output, passes on signals, and stops it if the lease is lost.

use std::{io, os::unix::process::ExitStatusExt, pin::pin, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Child,
    task::spawn_blocking,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    signals::{self, Signals},
    transcript::{Stream, Transcript},
};
use crate::client::Attempt;

/// A daemon that the command started may keep the pipes open. After the command's exit they get
/// this much time and this many bytes, which is more than a pipe holds.
const LINGER: Duration = Duration::from_secs(1);
const LINGER_BYTES: usize = 2 << 20;

const TIME_TO_STOP: Duration = Duration::from_secs(10);

pub struct Ended {
    pub exit_code: u8,
    /// The signal that killed the command, or that asked it to stop.
    pub signal: Option<i32>,
    pub transcript: Transcript,
    pub printed: io::Result<()>,
}

pub async fn watch(
    mut child: Child,
    attempt: &Attempt,
    signals: &mut Signals,
) -> io::Result<Ended> {
    let (transcript, exited) = (Mutex::new(Transcript::default()), CancellationToken::new());
    let stdout = copy(child.stdout.take(), Stream::Stdout, &transcript, &exited);
    let stderr = copy(child.stderr.take(), Stream::Stderr, &transcript, &exited);
    let copying = async {
        let (stdout, stderr) = tokio::join!(stdout, stderr);
        stdout.and(stderr)
    };
    let mut copying = pin!(futures_util::future::maybe_done(copying));
    let ended = tokio::select! {
        ended = supervise(&mut child, attempt, signals) => ended,
        never = async { copying.as_mut().await; std::future::pending().await } => never,
    };
    let (exit_code, signal) = ended?;
    exited.cancel();
    tokio::select! {
        biased;
        () = copying.as_mut() => {}
        // Whoever reads our output may have stalled.
        _ = signals.next() => transcript.lock().incomplete = true,
    }
    Ok(Ended {
        exit_code,
        signal,
        transcript: std::mem::take(&mut transcript.lock()),
        printed: copying
            .take_output()
            .unwrap_or(Err(io::ErrorKind::Interrupted.into())),
    })
}

async fn supervise(
    child: &mut Child,
    attempt: &Attempt,
    signals: &mut Signals,
) -> io::Result<(u8, Option<i32>)> {
    // The id is the child's until `wait` has returned.
    let pid = Pid::from_raw(child.id().expect("the child is not reaped yet") as i32);
    let mut stop_if_lost = pin!(async {
        attempt.lost().await;
        kill(pid, Signal::SIGTERM).ok();
        sleep(TIME_TO_STOP).await;
        kill(pid, Signal::SIGKILL).ok();
        std::future::pending().await
    });
    let mut interrupted = None;
    let status = loop {
        tokio::select! {
            // Ctrl-C reaches the command too, and must be noticed before its exit is.
            biased;
            signal = signals.next() => {
                interrupted = interrupted.or(signals::interrupts(signal).then_some(signal as i32));
                kill(pid, signal).ok();
            }
            status = child.wait() => break status?,
            () = &mut stop_if_lost => {}
        }
    };
    let signal = status.signal().or(interrupted);
    let exit_code = match (status.code(), signal) {
        (None | Some(0), Some(signal)) => signals::exit_code(signal),
        (code, _) => code.unwrap_or(1) as u8,
    };
    Ok((exit_code, signal))
}

/// Reads on after an error in printing, so that the command isn't disturbed.
async fn copy(
    pipe: Option<impl AsyncRead + Unpin>,
    stream: Stream,
    transcript: &Mutex<Transcript>,
    exited: &CancellationToken,
) -> io::Result<()> {
    let Some(mut pipe) = pipe else {
        return Ok(());
    };
    let (mut time_left, mut bytes_left) = (LINGER, LINGER_BYTES);
    let (mut buffer, mut printed) = (vec![0; 64 << 10], Ok(()));
    while bytes_left > 0 {
        let (lingering, started) = (exited.is_cancelled(), Instant::now());
        let length = tokio::select! {
            biased;
            read = pipe.read(&mut buffer) => read.inspect_err(|_| transcript.lock().incomplete = true)?,
            () = async { exited.cancelled().await; sleep(time_left).await } => 0,
        };
        if length == 0 {
            break;
        }
        if lingering {
            time_left = time_left.saturating_sub(started.elapsed());
            bytes_left = bytes_left.saturating_sub(length);
        }
        let bytes = buffer[..length].to_vec();
        transcript.lock().add(stream, &bytes);
        printed = printed.and(spawn_blocking(move || stream.print(&bytes)).await?);
    }
    printed
}
