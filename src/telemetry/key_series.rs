//! The series that are labelled by namespace and operation, within a budget.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use metrics::{Counter, Gauge, counter, gauge};

use crate::domain::State;

/// Callers choose these label values, so past a budget they fold into one.
const NAMESPACE_BUDGET: usize = 200;
const OPERATION_BUDGET: usize = 1000;
const OPERATIONS_PER_NAMESPACE: usize = 200;
const OTHER: &str = "(other)";

#[derive(Clone, Copy, Debug)]
pub enum BeginOutcome {
    Miss,
    Hit,
    Conflict,
    InProgress,
    InDoubt,
    Takeover,
    Resend,
}

impl BeginOutcome {
    const NAMES: [&str; 7] = [
        "miss",
        "hit",
        "conflict",
        "in_progress",
        "in_doubt",
        "takeover",
        "resend",
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

const ENDINGS: [State; 4] = [
    State::Completed,
    State::Failed,
    State::Released,
    State::InDoubt,
];

/// All start at zero together, so that `increase()` sees an operation's first conflict.
pub struct OperationSeries {
    begins: [Counter; 7],
    /// The same counts for GetStats, because a `Counter` can't be read.
    begin_counts: [AtomicU64; 7],
    finishes: [Counter; 4],
    pub lost_leases: Counter,
}

impl OperationSeries {
    pub fn began(&self, outcome: BeginOutcome) {
        self.begins[outcome as usize].increment(1);
        self.begin_counts[outcome as usize].fetch_add(1, Relaxed);
    }

    pub fn finished(&self, state: State) {
        if let Some(position) = ENDINGS.iter().position(|&ending| ending == state) {
            self.finishes[position].increment(1);
        }
    }
}

struct NamespaceSeries {
    operations: HashMap<String, Arc<OperationSeries>>,
    running: Gauge,
    in_doubt: Gauge,
    oldest_in_doubt_age: Gauge,
}

#[derive(Default)]
pub struct KeySeries {
    namespaces: HashMap<String, NamespaceSeries>,
    operation_count: usize,
}

impl KeySeries {
    /// The labels that a pair is counted under.
    fn fold<'a>(&self, namespace: &'a str, operation: &'a str) -> (&'a str, &'a str) {
        let known = self
            .namespaces
            .get(namespace)
            .map(|series| &series.operations);
        let is_full = self.operation_count >= OPERATION_BUDGET
            || known.is_some_and(|known| known.len() >= OPERATIONS_PER_NAMESPACE);
        match known {
            None if self.namespaces.len() >= NAMESPACE_BUDGET => (OTHER, OTHER),
            Some(known) if known.contains_key(operation) => (namespace, operation),
            _ => (namespace, if is_full { OTHER } else { operation }),
        }
    }

    fn namespace(&mut self, name: &str) -> &mut NamespaceSeries {
        let labels = [("key_namespace", name.to_owned())];
        self.namespaces
            .entry(name.to_owned())
            .or_insert_with(|| NamespaceSeries {
                operations: HashMap::default(),
                running: gauge!("onceward_keys_running", &labels),
                in_doubt: gauge!("onceward_keys_in_doubt", &labels),
                oldest_in_doubt_age: gauge!("onceward_oldest_in_doubt_age_seconds", &labels),
            })
    }

    pub fn find(&self, namespace: &str, operation: &str) -> Option<Arc<OperationSeries>> {
        let find = |(namespace, operation): (&str, &str)| {
            self.namespaces.get(namespace)?.operations.get(operation)
        };
        find((namespace, operation))
            .or_else(|| find(self.fold(namespace, operation)))
            .cloned()
    }

    pub fn add(&mut self, namespace: &str, operation: &str) -> Arc<OperationSeries> {
        let (namespace, operation) = self.fold(namespace, operation);
        // The exporter takes a backslash for an escape that is already made.
        let pair = [
            ("key_namespace", namespace.to_owned()),
            ("operation", operation.replace('\\', r"\\")),
        ];
        let with = |name, value: &str| [&pair[..], &[(name, value.to_owned())]].concat();
        let series = Arc::new(OperationSeries {
            begins: BeginOutcome::NAMES
                .map(|o| counter!("onceward_begin_total", &with("outcome", o))),
            begin_counts: Default::default(),
            finishes: ENDINGS.map(|s| counter!("onceward_finish_total", &with("state", s.name()))),
            lost_leases: counter!("onceward_lost_leases_total", &pair),
        });
        let operations = &mut self.namespace(namespace).operations;
        if operations
            .insert(operation.to_owned(), series.clone())
            .is_none()
        {
            self.operation_count += 1;
        }
        series
    }

    pub fn begin_counts(&self, is_wanted: impl Fn(&str) -> bool) -> BTreeMap<String, u64> {
        let namespaces = self.namespaces.iter().filter(|(name, _)| is_wanted(name));
        let mut totals = [0; 7];
        for series in namespaces.flat_map(|(_, series)| series.operations.values()) {
            for (total, count) in totals.iter_mut().zip(&series.begin_counts) {
                *total += count.load(Relaxed);
            }
        }
        BeginOutcome::NAMES
            .map(String::from)
            .into_iter()
            .zip(totals)
            .collect()
    }

    pub fn set_unfinished<'a>(
        &mut self,
        counts: impl Iterator<Item = (&'a str, u64, u64, Duration)>,
    ) {
        let mut totals: HashMap<&str, (u64, u64, Duration)> = HashMap::default();
        for (namespace, running, in_doubt, age) in counts {
            let (label, _) = self.fold(namespace, OTHER);
            self.namespace(label);
            let total = totals.entry(label).or_default();
            *total = (total.0 + running, total.1 + in_doubt, total.2.max(age));
        }
        for (label, series) in &self.namespaces {
            let (running, in_doubt, age) = totals.get(label.as_str()).copied().unwrap_or_default();
            series.running.set(running as f64);
            series.in_doubt.set(in_doubt as f64);
            series.oldest_in_doubt_age.set(age);
        }
    }
}
