//! Adds up the library's `tracing` spans on one thread.

use serde_json::{Value, json};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use tracing::{Id, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(false) };
    static ENTERED: RefCell<Vec<Instant>> = const { RefCell::new(Vec::new()) };
    static TOTALS: RefCell<BTreeMap<&'static str, (u32, Duration)>> = const { RefCell::new(BTreeMap::new()) };
}

struct Stages;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Stages {
    fn on_enter(&self, _: &Id, _: Context<S>) {
        ENTERED.with_borrow_mut(|entered| entered.push(Instant::now()));
    }

    fn on_exit(&self, id: &Id, context: Context<S>) {
        if let (Some(start), Some(span), true) = (
            ENTERED.with_borrow_mut(Vec::pop),
            context.metadata(id),
            RECORDING.get(),
        ) {
            TOTALS.with_borrow_mut(|totals| {
                let total = totals.entry(span.name()).or_default();
                *total = (total.0 + 1, total.1 + start.elapsed());
            });
        }
    }
}

pub fn install() -> anyhow::Result<()> {
    Ok(tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(Stages),
    )?)
}

pub fn record<T>(wanted: bool, work: impl FnOnce() -> T) -> T {
    RECORDING.set(wanted);
    let outcome = work();
    RECORDING.set(false);
    outcome
}

/// Each stage's count and milliseconds for one of `calls`, since the last time. Stages nest.
pub fn take(calls: usize) -> Value {
    let each = |total: f64| crate::report::rounded(total / calls as f64);
    TOTALS
        .take()
        .into_iter()
        .map(|(name, (count, time))| {
            (
                name,
                json!({"count": each(count.into()), "ms": each(time.as_secs_f64() * 1e3)}),
            )
        })
        .collect()
}
