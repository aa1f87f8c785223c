//! Adds up the library's `tracing` spans on one thread.

use crate::report::rounded;
use serde_json::{Map, Value, json};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use tracing::{Id, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

#[derive(Default)]
struct Total {
    count: u32,
    time: Duration,
}

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(false) };
    /// When each open span was entered, with the innermost last.
    static STARTS: RefCell<Vec<Instant>> = const { RefCell::new(Vec::new()) };
    /// By the name of the span.
    static TOTALS: RefCell<BTreeMap<&'static str, Total>> = const { RefCell::new(BTreeMap::new()) };
}

struct Stages;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Stages {
    fn on_enter(&self, _: &Id, _: Context<S>) {
        STARTS.with_borrow_mut(|starts| starts.push(Instant::now()));
    }

    fn on_exit(&self, id: &Id, context: Context<S>) {
        let Some(start) = STARTS.with_borrow_mut(Vec::pop) else {
            return;
        };
        if RECORDING.get()
            && let Some(span) = context.metadata(id)
        {
            TOTALS.with_borrow_mut(|totals| {
                let total = totals.entry(span.name()).or_default();
                total.count += 1;
                total.time += start.elapsed();
            });
        }
    }
}

pub fn install() -> anyhow::Result<()> {
    let subscriber = tracing_subscriber::registry().with(Stages);
    tracing::subscriber::set_global_default(subscriber)?;
    Ok(())
}

/// Runs `work`, and adds its spans to the totals if `enabled`.
pub fn record<T>(enabled: bool, work: impl FnOnce() -> T) -> T {
    RECORDING.set(enabled);
    let result = work();
    RECORDING.set(false);
    result
}

pub fn reset() {
    TOTALS.with_borrow_mut(BTreeMap::clear);
}

/// Each stage's count and milliseconds, as means over `calls`. It resets the totals. The time of a
/// stage includes that of the stages inside it.
pub fn take(calls: usize) -> Value {
    let mut stages = Map::new();
    for (name, total) in TOTALS.take() {
        let count = total.count as f64 / calls as f64;
        let ms = total.time.as_secs_f64() * 1e3 / calls as f64;
        let stage = json!({"count": rounded(count), "ms": rounded(ms)});
        stages.insert(name.to_owned(), stage);
    }
    Value::Object(stages)
}
