use std::borrow::Cow;

/// Why a call got an error. The names are part of the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    InvalidField,
    ResponseTooLarge,
    LeaseLost,
    AttemptEnded,
    AlreadyFinished,
    NotInDoubt,
    KeyChanged,
    KeyUnfinished,
    Unauthenticated,
    PermissionDenied,
    ReplyTooLarge,
    /// Nothing was written.
    Overloaded,
    /// The write may or may not have happened.
    StoreUnavailable,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::InvalidField => "INVALID_FIELD",
            Self::ResponseTooLarge => "RESPONSE_TOO_LARGE",
            Self::LeaseLost => "LEASE_LOST",
            Self::AttemptEnded => "ATTEMPT_ENDED",
            Self::AlreadyFinished => "ALREADY_FINISHED",
            Self::NotInDoubt => "NOT_IN_DOUBT",
            Self::KeyChanged => "KEY_CHANGED",
            Self::KeyUnfinished => "KEY_UNFINISHED",
            Self::Unauthenticated => "UNAUTHENTICATED",
            Self::PermissionDenied => "PERMISSION_DENIED",
            Self::ReplyTooLarge => "REPLY_TOO_LARGE",
            Self::Overloaded => "OVERLOADED",
            Self::StoreUnavailable => "STORE_UNAVAILABLE",
        }
    }

    pub fn because(self, message: impl Into<Cow<'static, str>>) -> Refusal {
        Refusal {
            reason: self,
            message: message.into(),
        }
    }
}

/// An error for the caller. Its message names the cause and the remedy, and quotes no data.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    pub message: Cow<'static, str>,
}

impl Refusal {
    pub fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Reason::InvalidField.because(message)
    }

    pub fn overloaded(what: &str) -> Self {
        Reason::Overloaded.because(format!(
            "the server has too many {what}; nothing was written, so resend after a pause"
        ))
    }

    pub fn key_unfinished() -> Self {
        Reason::KeyUnfinished
            .because("the key is running or in doubt; resolve it first, or set force")
    }

    pub fn store_unavailable() -> Self {
        Reason::StoreUnavailable.because(
            "the database did not answer; the write may or may not have happened, so resend the same call",
        )
    }
}
