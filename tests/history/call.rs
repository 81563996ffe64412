//! What a caller asked and was told, in terms that owe nothing to the service. Times are microseconds.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Phase {
    Running,
    InDoubt,
    Released,
    Completed(u32),
    Failed(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Complete(u32),
    Permanent(u32),
    InDoubt,
    Retryable { doubt_cleared: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Input {
    Begin {
        attempt: u64,
        request: Option<u8>,
        lease: i64,
        retention: i64,
        take_over: bool,
        wait: i64,
    },
    End {
        attempt: u64,
        kind: Kind,
    },
    /// The checkpoint is the attempt and the sequence.
    Extend {
        attempt: u64,
        lease: i64,
        sequence: u64,
    },
    Lookup,
    Resolve {
        version: i64,
        phase: Phase,
    },
    Forget {
        force: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    Acquired {
        number: u32,
        recovering: bool,
        checkpoint: Option<(u64, u64)>,
        fencing_token: i64,
    },
    Replay(Phase),
    Conflict,
    InProgress,
    InDoubt {
        number: u32,
    },
    Done,
    Found {
        phase: Phase,
        number: u32,
        version: i64,
    },
    Absent,
    Refused(String),
    Overloaded,
    /// It may take effect, at any time until `answered`.
    Unknown,
}

impl Output {
    pub fn kind(&self) -> String {
        match self {
            Self::Acquired {
                recovering: true, ..
            } => "Takeover".to_owned(),
            Self::Refused(reason) => reason.clone(),
            other => format!("{other:?}")
                .split([' ', '('])
                .next()
                .unwrap()
                .to_owned(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Call {
    pub input: Input,
    pub output: Output,
    pub sent: i64,
    pub answered: i64,
}
