//! The Rust client. Concurrent calls on one [`Client`] share `Batch` RPCs, and a lone call goes at once.
//!
//! ```no_run
//! use onceward::{client::Client, proto::{BeginRequest, KeyId, begin_response::Outcome}};
//!
//! # async fn example() -> Result<(), onceward::client::CallError> {
//! let client = Client::builder("localhost:50051").build()?;
//! let id = KeyId { operation: "orders.create".into(), key: "k1".into(), ..Default::default() };
//! let begun = client.begin(BeginRequest { id: Some(id), ..Default::default() }).await?;
//! if let Some(Outcome::Acquired(attempt)) = begun.outcome {
//!     println!("attempt {} may do the work", attempt.attempt_number);
//! }
//! # Ok(()) }
//! ```

mod builder;
mod error;
mod sharing;
mod transport;

pub use self::{builder::Builder, error::CallError, transport::Authorized};
use self::{sharing::Sharing, transport::Transport};
use crate::proto::{
    self, admin_service_client::AdminServiceClient, batch_call::Call, batch_result::Result as Reply,
};

/// Cheap to clone; clones share their connections and their batches.
#[derive(Clone)]
pub struct Client {
    transport: Transport,
    sharing: Option<Sharing>,
}

macro_rules! raw_calls {
    ($($(#[$doc:meta])* $name:ident: $variant:ident($request:ident) -> $response:ident;)*) => {$(
        $(#[$doc])*
        pub async fn $name(&self, request: proto::$request) -> Result<proto::$response, CallError> {
            match self.send(Call::$variant(request)).await? {
                Reply::$variant(response) => Ok(response),
                _ => Err(CallError::bad_reply()),
            }
        }
    )*};
}

impl Client {
    /// Takes `host:port`, `http://host:port` or `https://host:port`.
    pub fn builder(url: impl Into<String>) -> Builder {
        Builder::new(url.into())
    }

    raw_calls! {
        /// Asks for the right to do the work. Only `Acquired` grants it.
        begin: Begin(BeginRequest) -> BeginResponse;
        /// Stores the work's response for good.
        complete: Complete(CompleteRequest) -> CompleteResponse;
        /// Ends the attempt without success.
        fail: Fail(FailRequest) -> FailResponse;
        /// Renews the lease, and may save a checkpoint.
        extend: Extend(ExtendRequest) -> ExtendResponse;
        /// Reads a key without changing it.
        lookup: Lookup(LookupRequest) -> LookupResponse;
    }

    /// Sends the calls as one RPC, and returns each one's result in order.
    pub async fn batch(
        &self,
        calls: Vec<Call>,
    ) -> Result<Vec<Result<Reply, CallError>>, CallError> {
        self.transport.batch(calls).await
    }

    /// `AdminService`, on the same connections and with the same token.
    pub fn admin(&self) -> AdminServiceClient<Authorized> {
        AdminServiceClient::new(self.transport.channel.clone())
    }

    async fn send(&self, call: Call) -> Result<Reply, CallError> {
        match &self.sharing {
            Some(sharing) if sharing::may_share(&call) => sharing.send(call).await,
            _ => self.transport.alone(call).await,
        }
    }
}
