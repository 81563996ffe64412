//! Calls gather while earlier RPCs are in flight, and then leave together. There is no timer.

use std::{collections::HashSet, sync::Arc};

use tokio::sync::{Semaphore, mpsc, oneshot};
use tonic::Code;

use super::{
    CallError, TraceContext,
    transport::{Transport, wait_of},
};
use crate::proto::{MAX_BATCH_CALLS, batch_call::Call, batch_result::Result as Reply};

const RPCS_IN_FLIGHT: usize = 4;
const QUEUED_CALLS: usize = 4096;

/// A larger call gains nothing from company. This also keeps a batch far below 4 MiB.
const SHARED_CALL_BYTES: usize = 64 << 10;
const BATCH_BYTES: usize = 192 << 10;

type Answer = Result<Reply, CallError>;

struct Queued {
    call: Call,
    trace: Option<TraceContext>,
    reply: oneshot::Sender<Answer>,
}

#[derive(Clone)]
pub struct Sharing {
    queue: mpsc::Sender<Queued>,
    transport: Transport,
}

pub fn may_share(call: &Call) -> bool {
    wait_of(call).is_zero() && call.encoded_len() <= SHARED_CALL_BYTES
}

impl Sharing {
    pub fn start(transport: Transport) -> Self {
        let (queue, queued) = mpsc::channel(QUEUED_CALLS);
        tokio::spawn(dispatch(queued, transport.clone()));
        Self { queue, transport }
    }

    pub async fn send(&self, call: Call, trace: Option<&TraceContext>) -> Answer {
        let stopped = || CallError::new(Code::Cancelled, "the client's runtime has stopped");
        let spare = matches!(call, Call::Begin(_) | Call::Lookup(_)).then(|| call.clone());
        let (reply, answer) = oneshot::channel();
        self.queue
            .send(Queued {
                call,
                trace: trace.cloned(),
                reply,
            })
            .await
            .map_err(|_| stopped())?;
        match (answer.await.map_err(|_| stopped())?, spare) {
            (Err(error), Some(call)) if error.reason == "REPLY_TOO_LARGE" => {
                Box::pin(self.transport.alone(call, trace)).await
            }
            (answer, _) => answer,
        }
    }
}

async fn dispatch(mut queued: mpsc::Receiver<Queued>, transport: Transport) {
    let slots = Arc::new(Semaphore::new(RPCS_IN_FLIGHT));
    let mut next = None;
    while let Ok(slot) = slots.clone().acquire_owned().await {
        if next.is_none() {
            next = queued.recv().await;
        }
        if next.is_none() {
            return;
        }
        let (mut calls, mut replies) = (Vec::new(), Vec::new());
        let (mut bytes, mut attempts) = (0, HashSet::new());
        let mut last_trace = None;
        while let Some(Queued { call, trace, reply }) =
            next.take().or_else(|| queued.try_recv().ok())
        {
            if let Call::Begin(begin) = &call {
                if reply.is_closed() {
                    continue;
                }
                // The server refuses a Begin and its resend in one batch.
                if !begin.attempt_id.is_empty() && !attempts.insert(begin.attempt_id.clone()) {
                    next = Some(Queued { call, trace, reply });
                    break;
                }
            }
            bytes += call.encoded_len();
            calls.push(call);
            replies.push(reply);
            last_trace = trace;
            if calls.len() == MAX_BATCH_CALLS || bytes >= BATCH_BYTES {
                break;
            }
        }
        let transport = transport.clone();
        tokio::spawn(async move {
            let answers = send(&transport, calls, last_trace).await;
            for (reply, answer) in replies.into_iter().zip(answers) {
                // The caller may have gone.
                reply.send(answer).ok();
            }
            drop(slot);
        });
    }
}

/// Only a lone call carries its trace: a shared batch belongs to none.
async fn send(
    transport: &Transport,
    mut calls: Vec<Call>,
    trace: Option<TraceContext>,
) -> Vec<Answer> {
    match calls.len() {
        0 => Vec::new(),
        1 => vec![transport.alone(calls.remove(0), trace.as_ref()).await],
        size => (transport.batch(calls, None).await).unwrap_or_else(|error| vec![Err(error); size]),
    }
}
